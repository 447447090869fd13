"""`eval --video`: films a Gymnasium world, with a frame for each reading."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from midstride.config.destinations import check_destination
from midstride.config.load import Draft
from midstride.config.worlds import given
from midstride.devices.device import Device, Sample
from midstride.devices.sim.gym import GymDevice
from midstride.devices.wrappers import DeviceWrapper, innermost
from midstride.runtime.arrays import Array
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.errors import BadInput, explain

VIDEO = "eval.mp4"
_LEAST_FRAMES_PER_S = 1.0
_MOST_FRAMES_PER_S = 60.0
_INSTALL = "Install midstride with its `video` extra."


def ask_for_frames(drafted: Draft, clock: str | None) -> None:
    """Change the experiment so that its world renders images, on the virtual clock."""
    world = drafted.tables["world"]
    if world.get("kind") not in ("gym", given.KIND):
        raise BadInput(f"Only a Gymnasium world can be filmed, and this one is {world.get('kind')}. Leave out --video.")
    if clock and clock.strip().lower() != "virtual":
        raise BadInput(
            "Rendering would make a wall-clock run late, so --video needs the virtual clock. Leave out --clock."
        )
    drafted.tables["run"]["clock"] = "virtual"
    if world["kind"] == "gym":  # a given environment has the render mode that its maker chose
        world["options"] = world.get("options", {}) | {"render_mode": "rgb_array"}


@contextmanager
def filming(path: Path, spare: Device, period_s: float) -> Iterator[Callable[[Device], Device]]:
    """Yields a function that wraps the run's device, so that it is filmed to `path`.

    Rendering is first tried on `spare`, which is then closed. Raises BadInput.
    """
    check_destination(path, ".mp4", "The film is MP4")
    try:
        import imageio_ffmpeg  # noqa: F401
    except ImportError:
        raise BadInput(f"--video needs imageio-ffmpeg. {_INSTALL}") from None
    try:
        spare.reset(0, np.random.default_rng(0))
        _render(spare)
    except Exception as error:
        hint = _INSTALL if "install" in str(error) else "Without a screen, MuJoCo needs MUJOCO_GL=egl or osmesa."
        raise BadInput(f"This world cannot be rendered: {explain(error)}. {hint}") from error
    finally:
        spare.close()
    try:
        path.touch()
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Give another file with --out.") from None
    with closing(_VideoWriter(path, period_s)) as writer:
        yield lambda device: _FilmedDevice(device, writer)


class _VideoWriter:
    """Writes an MP4 file that plays in world time. A world that is faster than 60 Hz has readings left out."""

    def __init__(self, path: Path, period_s: float) -> None:
        self._path = path
        self._frame_ns = round(SECOND * max(period_s, 1 / _MOST_FRAMES_PER_S))
        self._due_ns: Nanos = 0
        self._encoder: Generator[None, Array | None, None] | None = None

    def add_frame_if_due(self, now: Nanos, device: Device) -> None:
        slack_ns = self._frame_ns // 2
        if now < self._due_ns - slack_ns:
            return
        self._due_ns = max(self._due_ns, now - slack_ns) + self._frame_ns
        frame = _render(device)
        if self._encoder is None:
            self._encoder = self._start_encoder(width=frame.shape[1], height=frame.shape[0])
        self._encoder.send(frame)

    def close(self) -> None:
        if self._encoder:
            self._encoder.close()

    def _start_encoder(self, width: int, height: int) -> Generator[None, Array | None, None]:
        from imageio_ffmpeg import write_frames

        encoder: Generator[None, Array | None, None] = write_frames(
            str(self._path),
            (width, height),
            fps=max(SECOND / self._frame_ns, _LEAST_FRAMES_PER_S),
            macro_block_size=2,
            ffmpeg_log_level="error",
            output_params=["-preset", "veryfast", "-f", "mp4"],
        )
        encoder.send(None)  # starts ffmpeg
        return encoder


class _FilmedDevice(DeviceWrapper):
    def __init__(self, device: Device, writer: _VideoWriter) -> None:
        super().__init__(device)
        self._writer = writer

    def read(self, now: Nanos) -> Sample | None:
        sample = self.wrapped.read(now)
        if sample is not None:
            self._writer.add_frame_if_due(now, self.wrapped)
        return sample


def _gym_device(device: Device) -> GymDevice:
    inner = innermost(device)
    assert isinstance(inner, GymDevice)  # `ask_for_frames` refuses other worlds
    return inner


def _render(device: Device) -> Array:
    """An RGB image of shape (height, width, 3)."""
    frame = np.asarray(_gym_device(device).env.render())
    if frame.ndim != 3 or frame.shape[2] != 3:
        raise BadInput('its render() gives no RGB image, as it should with render_mode="rgb_array"')
    return np.ascontiguousarray(frame, np.uint8)
