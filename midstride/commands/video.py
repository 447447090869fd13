"""`eval --video`: a frame of a Gymnasium world for each reading."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from midstride.config.destinations import check_destination
from midstride.config.load import Draft
from midstride.devices.device import Device, Sample, close_device
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.errors import BadInput, explain

VIDEO = "eval.mp4"
_FRAMES_PER_S = (1.0, 60.0)
_INSTALL = "Install midstride with its `video` extra."


def ask_for_frames(drafted: Draft, clock: str | None) -> None:
    world = drafted.tables["world"]
    if world.get("kind") != "gym":
        raise BadInput(f"Only a Gymnasium world can be filmed, and this one is {world.get('kind')}. Leave out --video.")
    if clock and clock.strip().lower() != "virtual":
        raise BadInput(
            "Rendering would make a wall-clock run late, so --video needs the virtual clock. Leave out --clock."
        )
    drafted.tables["run"]["clock"] = "virtual"
    world["options"] = world.get("options", {}) | {"render_mode": "rgb_array"}


@dataclass
class Camera:
    """Films in world time. A world that is faster than 60 Hz has readings left out."""

    path: Path
    period_s: float
    _writer: Any = None
    _due_ns: Nanos = 0

    def __call__(self, device: Device) -> Any:
        return _Filmed(device, self)

    def shoot(self, now: Nanos, env: Any) -> None:
        frame_ns = round(SECOND * max(self.period_s, 1 / _FRAMES_PER_S[1]))
        if now < self._due_ns - frame_ns // 2:
            return
        self._due_ns = max(self._due_ns, now - frame_ns // 2) + frame_ns
        frame = _frame(env)
        if self._writer is None:
            from imageio_ffmpeg import write_frames

            rate = max(SECOND / frame_ns, _FRAMES_PER_S[0])
            quick = ["-preset", "veryfast", "-f", "mp4"]
            self._writer = write_frames(
                str(self.path),
                frame.shape[1::-1],
                fps=rate,
                macro_block_size=2,
                ffmpeg_log_level="error",
                output_params=quick,
            )
            self._writer.send(None)
        self._writer.send(frame)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


@contextmanager
def filming(path: Path, device: Any, period_s: float) -> Iterator[Camera]:
    """`device` is a spare one, on which rendering is tried first."""
    check_destination(path, ".mp4", "The film is MP4")
    try:
        import imageio_ffmpeg  # noqa: F401
    except ImportError:
        raise BadInput(f"--video needs imageio-ffmpeg. {_INSTALL}") from None
    try:
        env = device.env
        env.reset(seed=0)
        _frame(env)
    except Exception as error:
        hint = _INSTALL if "install" in str(error) else "Without a screen, MuJoCo needs MUJOCO_GL=egl or osmesa."
        raise BadInput(f"This world cannot be rendered: {explain(error)}. {hint}") from error
    finally:
        close_device(device)
    try:
        path.touch()
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Give another file with --out.") from None
    camera = Camera(path, period_s)
    try:
        yield camera
    finally:
        camera.close()


def _frame(env: Any) -> Any:
    frame = env.render()
    if np.ndim(frame) != 3 or np.shape(frame)[2] != 3:
        raise BadInput("its render() gives no RGB image")
    return np.ascontiguousarray(frame, np.uint8)


class _Filmed:
    def __init__(self, device: Any, camera: Camera) -> None:
        self._device, self._camera = device, camera

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def read(self, now: Nanos) -> Sample | None:
        sample: Sample | None = self._device.read(now)
        if sample is not None:
            self._camera.shoot(now, self._device.env)
        return sample
