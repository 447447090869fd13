"""The Device protocol: what the runtime asks of a robot or a simulator."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from gymnasium import Env
from gymnasium.spaces import Space
from numpy.random import Generator

from midstride.runtime.arrays import Array
from midstride.runtime.durations import Nanos

SpaceValue: TypeAlias = Any
"""A member of a Gymnasium space: a number, an array, or a dict or tuple of them. Only the space knows which."""
AnySpace: TypeAlias = Space[SpaceValue]
GymEnv: TypeAlias = Env[SpaceValue, SpaceValue]


class Sample(NamedTuple):
    """One reading of a device."""

    observation: SpaceValue
    """A member of the device's observation space."""
    reward: float = 0.0
    """All that accrued since the previous sample. For a cost per second, multiply by the time between them."""
    terminated: bool = False
    """The task itself ended."""
    truncated: bool = False
    """The episode was cut short, by a time limit say."""
    applied: SpaceValue = None
    """The action in force when the sample was taken, in the form that `write` returns. None if that is the last
    one written. It is for a device whose ramp moves on between writes."""
    captured_ns: Nanos | Mapping[str, Nanos] | None = None
    """When the reading was taken, on the clock of `now`: one time, or one for each key of a Dict observation.
    None means now."""
    raw: Array | None = None
    """A number for each of the device's `raw_channels`, in a new array. It is recorded, and the agent never sees it."""


class DeviceFault(Exception):
    """The device is unplugged, rebooted or past a limit. It is halted, and `reset` is tried once it is re-armed."""


class MinimalDevice(Protocol):
    """The members that a user's class must have. `Device` adds the optional ones."""

    observation_space: AnySpace
    action_space: AnySpace
    """A Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."""
    hardware: bool
    """True if something real moves. It then needs arming, and cannot run on the virtual clock."""

    def reset(self, now: Nanos, rng: Generator) -> None:
        """Begin a new episode. `read` returns None until it is ready, and nothing is written until then."""
        ...

    def write(self, now: Nanos, action: SpaceValue) -> object:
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


class Device(MinimalDevice, Protocol):
    """A robot or a simulator. No call waits without a bound, and nothing moves before the first `reset`.

    The world calls it like this:

        for each episode:
            device.episodes_completed(count)
            device.reset(now, rng)
            until a sample ends the episode:
                device.read(now)            # once a period
                device.write(now, action)   # whenever a command arrives or expires
            device.episode_ended()
        device.park_step(now)               # once a period until it is true, if the run has reached its length
        device.halt()
        device.tend(now)                    # once a period while halted
        device.close()

    `halt` may come at any time, also twice or before `reset`; only `tend`, `reset` or `close` follows it. A device is
    made once to check the experiment, closed, and made again in the world's worker. If that worker is killed,
    hardware is made once more, and gets only `halt` and `close`.

    The members below are optional. A subclass inherits these defaults, and `UserDevice` gives them to any other class.
    """

    safe_action: SpaceValue = None
    """Written when a command expires. Hardware must have one. None means the Box's midpoint, or the first Discrete
    action."""
    period_s: float | None = None
    """The default period."""
    delay_s: float = 0.0
    """How long a written action takes to show in a sample, beyond the next reading."""
    watchdog_s: float | None = None
    """The device stops by itself this long after the last call."""
    channels: Sequence[str] | None = None
    """A name for each number of the observation, for use in `[world.limits]`."""
    raw_channels: Sequence[tuple[str, str]] = ()
    """The name and unit of each number in `Sample.raw`."""
    notices: Sequence[str] = ()
    """Sentences to show the user when the run begins."""

    @property
    def needs_tending(self) -> bool:
        """While this is true, a run that is ending keeps calling `tend`, for up to 10 s, before `close`."""
        return False

    @property
    def rising(self) -> bool:
        """Whether an arm is on its way to its start. It gives no readings meanwhile, and that is no trouble."""
        return False

    def tend(self, now: Nanos) -> str | None:
        """Look after the halted device, without starting any motion: switch off a motor that overheats, say.

        Returns a notice for the user, or None.
        """
        return None

    def park_step(self, now: Nanos) -> bool:
        """Move one period's way toward rest, and say whether it is there. Only `halt` follows.

        A run that is stopped, or whose device is halted, does not call it.
        """
        return True

    def episodes_completed(self, count: int) -> None:
        """Take note of the run's total before each `reset`, also after a restart. It is for a task that changes."""
        return None

    def episode_ended(self) -> None:
        """The safe action has been written, and nothing more is read or written until the next `reset`."""
        return None

    def counts(self) -> Mapping[str, float]:
        """Named running totals to show to the user, such as errors per servo."""
        return {}

    def power(self) -> str | None:
        """One sentence on whether torque or drive is on, for a run's last lines. None for a simulator.

        It is called often, so it does not talk to the hardware.
        """
        if self.hardware:
            return "Whether the device is still powered is not known, since it has no power() method."
        return None

    def close(self) -> None:
        """Release the port or the simulator."""
        return None
