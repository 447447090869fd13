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
    applied: Any = None
    """The action in force when the sample was taken, in the form that `write` returns. None if that is the last
    one written. It is for a device whose ramp moves on between writes."""


class DeviceFault(Exception):
    """The device is unplugged, rebooted or past a limit. It is halted, and `reset` is tried once it is re-armed."""


class Device(Protocol):
    """A robot or a simulator. No call waits without a bound, and nothing moves before the first `reset`.

    The order is `reset`, then `read` once a period and `write` whenever a command arrives or expires, until a
    sample ends the episode. `halt` may come at any time, also twice or before `reset`; only `tend`, `reset` or
    `close` follows it. A device is made once to check the experiment, closed, and made again in the world's worker.
    If that worker is killed, hardware is made once more, and gets only `halt` and `close`.

    Optional attributes:
        safe_action     written when a command expires. Hardware must have one. Default: the Box's midpoint, or
                        the first Discrete action.
        period_s        the default period.
        delay_s         how long a written action takes to show in a sample, beyond the next reading.
        watchdog_s      the device stops by itself this long after the last call.
        counts()        a dict of named running totals, such as errors per servo. Shown to the user.
        episodes_completed(count)
                        told the run's total before each `reset`, also after a restart, for a task that changes.
        tend(now)       called once a period while the device is halted, to look after it: to switch off a motor that
                        overheats, say. It starts no motion. Returns a notice for the user, or None.
        needs_tending   while it is true, a run that is ending keeps calling `tend`, for up to 10 s, before `close`.
        power()         one sentence on whether torque or drive is on, or that this is unknown. It may be a plain
                        attribute. It is read often, so it does not talk to the hardware. A run's last lines show it.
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

    def write(self, now: Nanos, action: Any) -> Any:
        """Apply a finite member of the action space, until the next one.

        May return the action that was really applied, after any clipping or ramp: a numpy array of the space's shape
        for a Box, or a numpy integer for a Discrete. Anything else, such as None or a byte count, means "as given".
        """
        ...

    def read(self, now: Nanos) -> Sample | None:
        """The newest sample, or None if there is nothing new."""
        ...

    def halt(self) -> None:
        """Go to the safe state and stay there."""
        ...


def close_device(device: Device) -> None:
    getattr(device, "close", bool)()
