"""`eval --video`."""

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest

import midstride
from midstride import BadInput

from support import toys
from support.recorded import midstride_command, record_agent


def test_a_video_has_a_frame_for_each_reading(tmp_path):
    record_agent("sac", tmp_path, steps=20)
    assert midstride_command("eval", tmp_path, "--video", "--steps", 30).exit_code == 0
    reader = imageio_ffmpeg.read_frames(str(tmp_path / "eval.mp4"))
    details, frames = next(reader), [np.frombuffer(frame, np.uint8) for frame in reader]
    assert (details["fps"], details["size"], len(frames)) == (20, (500, 500), 31)
    assert np.abs(frames[0].astype(int) - frames[-1]).mean() > 0.1
    with pytest.raises(BadInput, match="Cannot write"):
        midstride.eval(tmp_path, video=tmp_path / "nowhere" / "film.mp4")
    with pytest.raises(BadInput, match="virtual clock"):
        midstride.eval(tmp_path, video=True, clock="wall")


def test_only_a_gymnasium_world_that_renders_is_filmed(tmp_path, monkeypatch):
    toys.play(steps=20, out=tmp_path / "toy")
    with pytest.raises(BadInput, match="Only a Gymnasium world"):
        midstride.eval(tmp_path / "toy", video=True)
    record_agent("sac", tmp_path / "blind", steps=20)
    monkeypatch.setattr(type(gymnasium.make("Pendulum-v1").unwrapped), "render", lambda self: None)
    with pytest.raises(BadInput, match="cannot be rendered"):
        midstride.eval(tmp_path / "blind", video=True, quiet=True)
    assert not (tmp_path / "blind" / "eval.mp4").exists()


def test_a_world_behind_delays_is_filmed_too(tmp_path):
    record_agent("sac", tmp_path, {"world.sensor_delay": "10ms", "world.motor_delay": "10ms"}, steps=20)
    result = midstride.eval(tmp_path, steps=10, video=True, quiet=True)
    _, *frames = imageio_ffmpeg.read_frames(str(result.video))
    assert len(frames) >= 10
