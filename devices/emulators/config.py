"""What an emulator is made from. It is plain data, so that it can be handed to the emulator's own process."""

from collections.abc import Mapping
from typing import NamedTuple

from midstride.devices.emulators.twin.calibration import CALIBRATION, ServoCalibration


class EmulatorFault(NamedTuple):
    kind: str
    """unplug, reboot, silence, jam, push or overheat."""
    at_s: float = 0.0
    lasts_s: float = float("inf")
    id: int | None = None
    """A servo. None means all of them."""


class Preset(NamedTuple):
    """Bytes that are in a servo's memory from the start, as if another program had left them there."""

    address: int
    data: tuple[int, ...]
    id: int | None = None
    """None means every servo."""


class TwinConfig(NamedTuple):
    calibration: Mapping[int, ServoCalibration] = CALIBRATION
    cube: str = "none"
    """"none", "fixed" or "random"."""
    vary: bool = False
    """Whether friction, gain, mass, delay and light are drawn anew for each episode."""


class EmulatorConfig(NamedTuple):
    kind: str
    """"arduino", or a servo family."""
    baud: int
    ids: tuple[int, ...] = (1,)
    mode: str = "position"
    boot_s: float = 0.3
    lose: float = 0.0
    """The share of replies that never arrive."""
    corrupt: float = 0.0
    """The share with one to three bytes changed."""
    slip: float = 0.0
    """The share with a byte inserted or deleted."""
    seed: int = 0
    faults: tuple[EmulatorFault, ...] = ()
    """Timed from when the robot is first armed."""
    volts: float | None = None
    gain: int | None = None
    """The servos' supply, and their P register. None means what is usual for the model."""
    loads: tuple[float, ...] | None = None
    """In Nm, in the order of `ids`. None means those of an arm."""
    presets: tuple[Preset, ...] = ()
    twin: TwinConfig | None = None
    """With this, the servos are the joints of a simulated SO-101."""
