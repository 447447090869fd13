"""`ServoFamily`: what differs between makers of bus servos."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import tau
from pkgutil import resolve_name
from typing import NamedTuple

from midstride.devices.robots.servos.bus import Packets, Register, SdkPort
from midstride.devices.robots.servos.families import FAMILIES
from midstride.runtime.errors import BadInput

RADIANS_PER_COUNT = tau / 4096
_CENTRE = 2048  # the count at 0 rad
_HEAVIEST_LOAD = 0.5  # of full torque. An SO-101 on 5 V takes 0.39 when it is stretched out


def to_counts(radians: float) -> int:
    return round(radians / RADIANS_PER_COUNT) + _CENTRE


def to_radians(counts: float) -> float:
    return (counts - _CENTRE) * RADIANS_PER_COUNT


class ServoModel(NamedTuple):
    """One servo, as its own memory describes it."""

    number: int
    mode: str
    """"position", "velocity", or the maker's name for any other."""
    lowest: int
    highest: int
    """The goal positions that it accepts, in counts."""
    speed_unit: float
    """In rad/s."""
    top_speed: float
    """The highest that it accepts and can reach, in rad/s."""
    amperes: float | None
    """Per unit of current. None if it reports its load instead."""
    top_current: float
    """The highest that its maker allows for, in amperes."""
    gain: float
    """Of its position controller: the share of full torque for each radian of error."""
    torque_limit: float = 1.0
    """The share of full torque that it is set to allow."""
    seam_advice: str = "Bring the joint near the middle of its travel, and switch its power off and on."
    """For when it reads past the seam of its encoder."""

    @property
    def heaviest_lead(self) -> float:
        """How far a joint may sag under a load that it can hold for long, in radians."""
        return _HEAVIEST_LOAD / self.gain


class ServoReading(NamedTuple):
    """In radians, rad/s, amperes, °C and volts."""

    position: float
    speed: float
    effort: float
    """Amperes, or the share of full load."""
    temperature: float
    voltage: float


@dataclass(frozen=True)
class ServoFamily:
    """One maker's protocol and control table."""

    name: str
    tool: str
    """The maker's program for changing a servo's settings."""
    bauds: tuple[int, ...]
    """Those to search, the likeliest first."""
    packets: Callable[[SdkPort], Packets]
    identity: Register
    """The block that is read once, on connecting."""
    model: Callable[[bytes], ServoModel]
    """From the identity block. Raises ValueError, saying what is wrong with the servo."""
    state: Register
    """The block that is read each period."""
    reading: Callable[[ServoModel, bytes], ServoReading]
    lag_s: Callable[[ServoModel, float], float]
    """How long a free joint trails a moving goal, at a supply of so many volts."""
    alarm: Callable[[int], str]
    """From a reply's status byte; empty if all is well."""
    overload: int
    """The status bit that a long grasp may raise, and that leaves the servo working. 0 if there is none."""
    weak_checksum: bool
    """Whether corrupt replies can pass the checksum, so that readings need a plausibility filter."""
    torque: Register
    speed_cap: Register
    goals: Mapping[str, Register]
    """By mode."""
    watchdog: Register | None
    """In units of 20 ms. Reads 255 once tripped, and goals are then refused until it is cleared."""


def load_family(kind: str) -> ServoFamily:
    try:
        family: ServoFamily = resolve_name(FAMILIES[kind].family)
    except ImportError as error:
        raise BadInput(f"{kind} needs the maker's SDK ({error}). Run `pip install 'midstride[servos]'`.") from None
    return family
