"""The protocol of a serial driver: what a Robot needs of the hardware."""

from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from midstride.devices.guard import Channel
from midstride.devices.robots.port import Port
from midstride.devices.robots.stall import StallLimit
from midstride.runtime.durations import MILLISECOND, Nanos

Steps = Iterator[None]
"""Slow work in short pieces. The world's worker does one piece each period."""
AGENT_GONE, HALTED, ALONE = "agent late or dead", "limit tripped, or run ended", "host killed, or cable pulled"
KILLED = "driver and world killed"
_PATIENCE: Nanos = 500 * MILLISECOND


class Lapsed(Exception):
    """The device's watchdog stopped it while the host was late. `engage` goes on from there."""


class Drive(Protocol):
    """The order is `connect`, `read`, `engage`, then `read` and `command` once a period. Any may raise DeviceFault."""

    port: Port
    inputs: list[Channel]
    """With the ranges outside which the guard trips. Known after `connect`, as are the outputs."""
    outputs: list[Channel]
    stall_limits: list[StallLimit]
    unchecked_limits: list[str]
    """The inputs whose limits could not be checked for their unit, since their ranges are not known."""
    watchdog_s: float | None

    @property
    def errors(self) -> Counter[str]: ...

    def connect(self) -> Steps:
        """Check that the expected robot is on the open port. Moves nothing."""
        ...

    def engage(self) -> Steps:
        """Switch the power stage on, at rest."""
        ...

    def read(self) -> list[float] | None:
        """One round trip: a value for each input, or None if no good reply came. May raise Lapsed."""
        ...

    def command(self, values: list[float]) -> None: ...

    def command_time(self) -> Nanos:
        """For how long one command keeps the line busy."""
        ...

    def read_time(self) -> Nanos:
        """For how long the bytes of one `read` are on the wire."""
        ...

    def halt(self) -> None:
        """Go to the safe state. Raises DeviceFault, naming whatever did not confirm it."""
        ...

    def tend(self, now: Nanos) -> str | None:
        """As `Device.tend`. It raises no DeviceFault."""
        ...

    @property
    def needs_tending(self) -> bool: ...

    def power(self) -> str:
        """As `Device.power`."""
        ...

    def close(self) -> None:
        """Finish whatever `tend` has announced, and release the port."""
        ...

    def search(self) -> str:
        """Look for the robot at other ids and baud rates, and say what is there. Slow; moves nothing."""
        ...

    def guarantees(self) -> dict[str, str]:
        """What stops the robot, for each of AGENT_GONE, HALTED, KILLED and ALONE."""
        ...


class Silence:
    """Tells a device that is gone from a few lost replies, or from a host that was late itself."""

    def __init__(self) -> None:
        self._since: Nanos = 0
        self._misses = 0

    def too_long(self, now: Nanos, heard: bool) -> bool:
        if heard or not self._misses:
            self._since = now
        self._misses = 0 if heard else self._misses + 1
        return self._misses >= 3 and now - self._since >= _PATIENCE
