"""`Guarded`, the one wrapper through which every command to hardware, and every reading from it, passes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, isfinite, isnan

from numpy.random import Generator

from midstride.devices.device import Device, Sample, SpaceValue
from midstride.devices.guard.channels import Channel, InputLimits
from midstride.devices.guard.outputs import outputs_of
from midstride.devices.guard.ramp import Ramp
from midstride.devices.guard.silence import SILENCE_S, SilenceWatch
from midstride.devices.guard.stall import StallLimit, StallWatch
from midstride.devices.spaces import Actions, numbers_of
from midstride.devices.wrappers import DeviceWrapper
from midstride.runtime.durations import Nanos


def _none_is_nan(values: Sequence[float]) -> bool:
    return isfinite(sum(values)) or not any(map(isnan, values))


@dataclass(frozen=True)
class GuardConfig:
    inputs: Sequence[Channel]
    """One for each number of the observation. A reading outside its range halts the device."""
    outputs: Sequence[Channel]
    """One for each number of the action's Box or Boxes, which is kept within its range."""
    safe_action: SpaceValue
    period_s: float
    ramp_s: float
    stall_limits: Sequence[StallLimit] = ()
    silence_s: float = SILENCE_S
    """Hardware is halted after this long without a usable reading."""
    usable: Callable[[Sequence[float]], bool] = _none_is_nan
    """Given a reading's numbers, whether it ends a silence."""
    reset_may_block: bool = True
    """Whether time spent inside the device's calls during a reset is exempt from `silence_s`."""
    rest_after_misses: float = inf
    """After this many reads in a row without a sample, the safe action is written."""
    keep_alive: bool = False
    """Whether the standing action is written again in each period without a command, to feed a watchdog."""


class Guarded(DeviceWrapper):
    """Clips and ramps a device's actions. Raises DeviceFault on a reading past its limit, a jam, or a long silence."""

    def __init__(self, device: Device, config: GuardConfig) -> None:
        super().__init__(device)
        self.config = config
        self.safe_action = config.safe_action
        self._ramp = Ramp(config.outputs, config.period_s, config.ramp_s)
        self._limits = InputLimits(config.inputs)
        self._stall = StallWatch(config.stall_limits, config.inputs, config.period_s)
        self._silence = SilenceWatch(config.period_s, config.silence_s if device.hardware else inf)
        self._actions = Actions.of(device, config.safe_action)
        self._outputs = outputs_of(device.action_space)
        if config.outputs:
            self.action_space = self._outputs.space(config.outputs)
        self._wanted_action = config.safe_action
        self._misses = 0
        self._parking = False
        self._cold = True
        """Until the first step is over. Like a reset, that may take long."""
        self._ramping = False
        """Whether the last action written has yet to be reached."""
        self._applied_since_write: object = None

    @property
    def applied(self) -> list[float]:
        """The value of each output now."""
        return self._ramp.applied

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._stop()
        if not self.hardware:
            self._ramp.forget_motion()
        self._silence.reset(now)
        began_ns = time.monotonic_ns()
        self.wrapped.reset(now, rng)
        self._excuse_time_since(began_ns)

    def write(self, now: Nanos, action: SpaceValue) -> object:
        self._applied_since_write = None
        if self.config.outputs:
            self._wanted_action = action
            wanted = self._outputs.numbers(action)
            allowed = self._ramp.admit(wanted)
            self._ramping = allowed != wanted
            action = self._outputs.action(allowed, action)
        return self._apply(now, action)

    def read(self, now: Nanos) -> Sample | None:
        self._silence.before_read(now)
        if self._silence.resetting or self._cold:
            self._cold = self._cold and self._silence.resetting
            began_ns = time.monotonic_ns()
            sample = self.wrapped.read(now)
            self._excuse_time_since(began_ns)
        else:
            sample = self.wrapped.read(now)
        if sample is None:
            self._note_miss(now)
        else:
            sample = self._check(now, sample)
        self._continue_standing_action(now)
        return sample

    def park_step(self, now: Nanos) -> bool:
        if not self._parking:
            self._parking = True
            self._stop()
            self._silence.reset(now)  # between episodes, nothing has been read
        self._silence.before_read(now)
        return self.wrapped.park_step(now)

    def halt(self) -> None:
        self._stop()
        self._parking = False
        self._silence.halt()
        self._stall.clear()
        self.wrapped.halt()

    def _check(self, now: Nanos, sample: Sample) -> Sample:
        """Returns the sample, with the action that the ramp has reached since the last write."""
        self._misses = 0
        values = numbers_of(self.observation_space, sample.observation)
        self._limits.check(values)
        self._stall.check(values)
        self._silence.after_read(now, heard=self.config.usable(values))
        if sample.terminated or sample.truncated:
            self._ramping = False
        if sample.applied is None and self._applied_since_write is not None:
            return sample._replace(applied=self._applied_since_write)
        return sample

    def _note_miss(self, now: Nanos) -> None:
        self._misses += 1
        if self._misses >= self.config.rest_after_misses:
            self.write(now, self.safe_action)
        self._silence.after_read(now, heard=False)

    def _continue_standing_action(self, now: Nanos) -> None:
        before = self._ramp.applied
        standing = self._ramp.tick()
        if standing is not None and (self.config.keep_alive or (self._ramping and standing != before)):
            self._applied_since_write = self._apply(now, self._outputs.action(standing, self._wanted_action))

    def _apply(self, now: Nanos, action: SpaceValue) -> object:
        """Returns what the device says that it applied, or else what it was given."""
        reported = self.wrapped.write(now, action)
        if reported is None or self._actions.from_device(reported) is None:
            return action
        return reported

    def _excuse_time_since(self, began_ns: Nanos) -> None:
        if self.config.reset_may_block:
            self._silence.excuse(time.monotonic_ns() - began_ns)

    def _stop(self) -> None:
        self._ramping = False
        self._applied_since_write = None
        self._wanted_action = self.safe_action
        self._ramp.stop()
