"""The protocol of a world."""

from typing import Any, NamedTuple, Protocol

from gymnasium.spaces import Space
from numpy.random import Generator

from midstride.runtime.durations import Nanos


class Sample(NamedTuple):
    observation: Any
    """A member of the device's observation space."""
    reward: float = 0.0
    """All that accrued since the previous sample. For a cost per second, multiply by the time between them."""
    terminated: bool = False
    """The task itself ended."""
    truncated: bool = False
    """The episode was cut short, by a time limit say."""


class DeviceFault(Exception):
    """The device is unplugged, rebooted or past a limit. It is halted, and `reset` is tried once it is re-armed."""


class Device(Protocol):
    """A robot or a simulator. No call waits without a bound, and nothing moves before the first `reset`.

    The order is `reset`, then `read` once a period and `write` whenever a command arrives or expires, until a
    sample ends the episode. `halt` may come at any time, also twice or before `reset`; only `reset` or `close`
    follows it. A device is made once to check the experiment, closed, and made again in the world's worker.

    Optional attributes:
        safe_action     written when a command expires. Hardware must have one. Default: the Box's midpoint, or
                        the first Discrete action.
        period_s        the default period.
        delay_s         how long a written action takes to show in a sample, beyond the next reading.
        watchdog_s      the device stops by itself this long after the last call.
        counts()        a dict of named running totals, such as errors per servo. Shown to the user.
        episodes_completed(count)
                        told the run's total before each `reset`, also after a restart, for a task that changes.
        close()         releases the port or the simulator.
    """

    @property
    def observation_space(self) -> Space[Any]: ...

    @property
    def action_space(self) -> Space[Any]:
        """A Box or a Discrete."""
        ...

    @property
    def hardware(self) -> bool:
        """True if something real moves. It then needs arming, and cannot run on the virtual clock."""
        ...

    def reset(self, now: Nanos, rng: Generator) -> None:
        """Begin a new episode. `read` returns None until it is ready, and nothing is written until then."""
        ...

    def write(self, now: Nanos, action: Any) -> None:
        """Apply a finite member of the action space, until the next one."""
        ...

    def read(self, now: Nanos) -> Sample | None:
        """The newest sample, or None if there is nothing new."""
        ...

    def halt(self) -> None:
        """Go to the safe state and stay there."""
        ...


def close_device(device: Device) -> None:
    getattr(device, "close", bool)()
