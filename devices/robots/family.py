"""What differs between makers of bus servos."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import tau
from typing import NamedTuple

from midstride.devices.robots.bus import Packets, Register, SdkPort

RADIANS_PER_COUNT = tau / 4096
CENTRE = 2048
"""The count at 0 rad."""


class ServoModel(NamedTuple):
    """One servo, as its own memory describes it."""

    number: int
    mode: str
    """"position", "velocity", or the maker's number for any other."""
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


class ServoReading(NamedTuple):
    position: float
    speed: float
    effort: float
    """Amperes, or the share of full load."""
    temperature: float
    voltage: float


@dataclass(frozen=True)
class Family:
    name: str
    tool: str
    """The maker's program for changing a servo's settings."""
    bauds: tuple[int, ...]
    packets: Callable[[SdkPort], Packets]
    identity: Register
    model: Callable[[bytes], ServoModel]
    """From the identity block. Raises ValueError, saying what is wrong with the servo."""
    state: Register
    reading: Callable[[ServoModel, bytes], ServoReading]
    alarm: Callable[[int], str]
    """From a reply's status byte; empty if all is well."""
    weak_checksum: bool
    torque: Register
    speed_cap: Register
    goals: Mapping[str, Register]
    """By mode."""
    watchdog: Register | None
    """In units of 20 ms. Reads 255 once tripped, and goals are then refused until it is cleared."""
