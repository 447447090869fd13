"""`RobotInterface`: what the code for one kind of serial hardware provides."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol, runtime_checkable

from midstride.devices.guard.channels import Channel
from midstride.devices.guard.stall import StallLimit
from midstride.devices.robots.port import Port
from midstride.runtime.durations import MILLISECOND, Nanos

Steps = Iterator[None]
"""Slow work as a generator that yields between short pieces. The world's worker does one piece each period."""
_TIMEOUT_NS: Nanos = 500 * MILLISECOND
_TIMEOUT_MISSES = 3


class WatchdogTripped(Exception):
    """The hardware's watchdog stopped it while the host was late. `engage` starts it again."""


class StopGuarantees(NamedTuple):
    """What stops the robot in each event, as `doctor` words it."""

    agent_late: str
    halted: str
    """A limit tripped, or the run ended."""
    processes_killed: str
    """The run's driver and the world's worker were killed together."""
    host_lost: str
    """The host died, or the cable was pulled."""


class RobotInterface(Protocol):
    """Talks to one kind of hardware. Any call may raise DeviceFault. `SerialRobot` calls it like this:

    yield from interface.connect()
    interface.read()                # the limits are checked before anything has power
    yield from interface.engage()
    once a period:
        interface.read()
        interface.command(values)
    interface.halt()
    """

    port: Port
    inputs: list[Channel]
    """With the ranges outside which the guard trips. Known after `connect`, as are the outputs."""
    outputs: list[Channel]
    stall_limits: list[StallLimit]
    unchecked_limits: list[str]
    """The inputs whose limits could not be checked for their unit, since their ranges are not known."""
    watchdog_s: float | None

    @property
    def errors(self) -> Counter[str]:
        """How many replies were lost or damaged, by source and kind."""
        ...

    def connect(self) -> Steps:
        """Check that the expected robot is on the open port. Moves nothing."""
        ...

    def engage(self) -> Steps:
        """Switch the power stage on, at rest."""
        ...

    def read(self) -> list[float] | None:
        """One round trip: a value for each input, or None if no good reply came. May raise WatchdogTripped."""
        ...

    def command(self, values: list[float]) -> None:
        """Send a value for each output, without waiting for a reply."""
        ...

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

    def guarantees(self) -> StopGuarantees: ...


@runtime_checkable
class RestToRest(Protocol):
    """An interface whose robot has a pose in which it can be left without power. Both moves follow `engage`."""

    @property
    def holding(self) -> bool:
        """Whether some motor had torque when it was last asked."""
        ...

    def rise(self) -> Steps:
        """Move to where the agent may take over, if it is not there."""
        ...

    def park(self) -> Steps:
        """Move to rest, and switch the power stage off."""
        ...


class ReplyTimeout:
    """Tells hardware that is gone from a few lost replies, or from a host that was late itself."""

    def __init__(self) -> None:
        self._since_ns: Nanos = 0
        self._misses = 0

    def expired(self, now: Nanos, heard: bool) -> bool:
        """Note whether a request was answered. True after three misses in a row that span half a second."""
        if heard or not self._misses:
            self._since_ns = now
        self._misses = 0 if heard else self._misses + 1
        return self._misses >= _TIMEOUT_MISSES and now - self._since_ns >= _TIMEOUT_NS
