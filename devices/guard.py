"""The limits that stand between an agent and anything real."""

import time
from collections.abc import Mapping, Sequence
from math import inf, isfinite
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.random import Generator

from midstride.devices.device import Device, DeviceFault, Sample, close_device
from midstride.devices.reach import Range, refuse_unreachable
from midstride.devices.silence import SILENCE_S, SilenceWatch
from midstride.devices.spaces import Actions
from midstride.devices.wrappers import DeviceWrapper
from midstride.runtime.arrays import Array
from midstride.runtime.durations import Nanos
from midstride.runtime.errors import BadInput

RAMP_S = 0.1
"""On hardware, by default."""
_SPACE_ADVICE = "That range is the device's observation or action space: widen the space if it is wrong."


class Channel(NamedTuple):
    """One number that a robot reports or takes."""

    name: str
    unit: str = ""
    low: float = -inf
    high: float = inf
    rest: float = 0.0
    """For an output: the value at which nothing is driven."""


def narrow(channels: Sequence[Channel], limits: Mapping[str, Range]) -> list[Channel]:
    """The channels, each with its range cut down to the user's limit on it."""
    narrowed = []
    for channel in channels:
        low, high = limits.get(channel.name, (-inf, inf))
        narrowed.append(channel._replace(low=max(low, channel.low), high=min(high, channel.high)))
    return narrowed


def watched(inputs: Sequence[Channel], limits: Mapping[str, Range]) -> list[Channel]:
    """The inputs, each with the user's limit as its range. A reading past its declared range alone is no fault."""
    return narrow([Channel(channel.name, channel.unit) for channel in inputs], limits)


def refuse_unknown(limits: Mapping[str, Range], names: Sequence[str]) -> None:
    if unknown := [name for name in limits if name not in names]:
        raise BadInput(
            f"[world.limits] names {unknown[0]!r}, which this device does not have. It has: {', '.join(names)}."
        )


def reach_of(channels: Sequence[Channel], name: str) -> Range:
    """The range that the channels of this name span between them."""
    named = [channel for channel in channels if channel.name == name]
    return min(channel.low for channel in named), max(channel.high for channel in named)


class Guard:
    """Trips on a reading outside its channel's range, and keeps actions within theirs and to a ramp.

    An action moves from rest to its limit in no less than `ramp_s`. The step to rest is never slowed.
    """

    def __init__(self, inputs: Sequence[Channel], outputs: Sequence[Channel], period_s: float, ramp_s: float) -> None:
        for output in outputs:
            if not (-inf < output.low <= output.rest <= output.high < inf and output.low < output.high):
                raise BadInput(
                    f"The limits leave {output.name} the range {output.low:g} to {output.high:g}. "
                    f"It must be finite, not empty, and include the safe value {output.rest:g}."
                )
        self._watched = [(i, c.low, c.high, c) for i, c in enumerate(inputs) if (c.low, c.high) != (-inf, inf)]
        self._outputs = outputs
        self._steps = [max(c.high - c.rest, c.rest - c.low) * period_s / ramp_s if ramp_s else inf for c in outputs]
        self.rest = [output.rest for output in outputs]
        self.stop()

    def check(self, values: Sequence[float]) -> None:
        for index, low, high, channel in self._watched:
            if not low <= values[index] <= high:
                reading = f"{values[index]:.4g} {channel.unit}".rstrip()
                raise DeviceFault(
                    f"{channel.name} reads {reading}, outside its limits of {low:.4g} to {high:.4g}. "
                    "Remove the cause, or widen the limit if that is safe."
                )

    def admit(self, action: list[float]) -> list[float]:
        """What may be applied of a finite action. More calls within one period do not speed the ramp."""
        self._wanted, self._written = action, True
        if action == self.rest:
            self.applied = self._before = self.rest
        else:
            self.applied = [
                min(max(wanted, before - step, output.low), before + step, output.high)
                for wanted, before, step, output in zip(action, self._before, self._steps, self._outputs, strict=True)
            ]
        return self.applied

    def tick(self) -> list[float] | None:
        """Begin a period. If the last one had no write, the standing action goes on, and this is what to apply."""
        self._before = self.applied
        standing = None if self._written else self.admit(self._wanted)
        self._written = False
        return standing

    def stop(self) -> None:
        self.admit(self.rest)


def box(outputs: Sequence[Channel], shape: tuple[int, ...] = (-1,)) -> Box:
    low, high = np.array([(output.low, output.high) for output in outputs], np.float32).T
    return Box(low.reshape(shape), high.reshape(shape))


class Guarded(DeviceWrapper):
    """A user's own Device behind a Guard.

    `limits` names "action", and parts of the observation: by the keys of a Dict space, by the device's optional
    `channels` attribute (one name for each number), or else by index.
    """

    def __init__(
        self,
        device: Device,
        limits: Mapping[str, Range],
        safe_action: Any,
        period_s: float,
        ramp_s: float,
        silence_s: float,
    ) -> None:
        super().__init__(device)
        self._device = device
        self._silence = SilenceWatch(period_s, silence_s if device.hardware else inf)
        self.observation_space, self.action_space = device.observation_space, device.action_space
        self.hardware, self.safe_action = device.hardware, safe_action
        inputs = _inputs(device)
        outputs = []
        if isinstance(space := device.action_space, Box):
            columns = zip(*(part.ravel().tolist() for part in (space.low, space.high, safe_action)), strict=True)
            outputs = [Channel("action", "", *column) for column in columns]
        known = list(dict.fromkeys(channel.name for channel in inputs + outputs))
        refuse_unknown(limits, known)
        self.reaches = {name: reach_of(inputs + outputs, name) for name in limits}
        """By limit: what the device's spaces allow."""
        for name, limit in limits.items():
            refuse_unreachable(name, limit, self.reaches[name], "", _SPACE_ADVICE)
        outputs = narrow(outputs, limits)
        if not limits:
            raise BadInput(
                f"Hardware moves only with limits set. Add [world.limits], with a range such as {known[0]} = [-1, 1] "
                f"for any of: {', '.join(known)}."
            )
        self._guard = Guard(watched(inputs, limits), outputs, period_s, ramp_s)
        if outputs:
            self.action_space = box(outputs, device.action_space.shape or ())
        self._actions = Actions.of(device, safe_action)
        self._ramping = False
        self._ramped_to: Any = None
        """What the ramp has applied since the last `write`."""

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._stop()
        self._silence.reset(now)
        began = time.monotonic_ns()
        self._device.reset(now, rng)
        self._silence.excuse(time.monotonic_ns() - began)

    def write(self, now: Nanos, action: Any) -> Any:
        self._ramped_to = None
        if self._guard.rest:
            wanted = np.ravel(action).tolist()
            action = self._shaped(self._guard.admit(wanted))
            self._ramping = self._guard.applied != wanted
        return self._apply(now, action)

    def read(self, now: Nanos) -> Sample | None:
        self._silence.before_read(now)
        if self._silence.resetting:
            began = time.monotonic_ns()
            sample = self._device.read(now)
            self._silence.excuse(time.monotonic_ns() - began)
        else:
            sample = self._device.read(now)
        if sample is None:
            self._silence.after_read(now, heard=False)
        else:
            values = _numbers(self.observation_space, sample.observation)
            self._guard.check(values)
            self._silence.after_read(now, heard=isfinite(sum(values)))
            self._ramping &= not (sample.terminated or sample.truncated)
            if sample.applied is None and self._ramped_to is not None:
                sample = sample._replace(applied=self._ramped_to)
        before = self._guard.applied
        standing = self._guard.tick()
        if self._ramping and standing is not None and standing != before:
            self._ramped_to = self._apply(now, self._shaped(standing))
        return sample

    def halt(self) -> None:
        self._stop()
        self._silence.halt()
        self._device.halt()

    def _apply(self, now: Nanos, action: Any) -> Any:
        """Returns what the device says that it applied, or else what it was given."""
        reported = self._device.write(now, action)
        return action if reported is None or self._actions.from_device(reported) is None else reported

    def _stop(self) -> None:
        self._ramping = False
        self._ramped_to = None
        self._guard.stop()

    def _shaped(self, values: list[float]) -> Array:
        return np.array(values, self._device.action_space.dtype).reshape(self.action_space.shape or ())


def guarded(
    device: Device,
    limits: Mapping[str, Range],
    safe_action: Any,
    period_s: float | None,
    ramp_s: float | None,
    silence_s: float = SILENCE_S,
) -> Device:
    """Hardware always gets a guard; a simulator only if it is given limits. None leaves a value to the device."""
    if not (device.hardware or limits):
        return device
    try:
        if not (period_s := period_s or getattr(device, "period_s", None)):
            raise BadInput('A guard needs a period. Give the device a period_s, or set period = "20ms" in [world].')
        actions = Actions.of(device, safe_action)
        ramp_s = RAMP_S * device.hardware if ramp_s is None else ramp_s
        return Guarded(device, limits, actions.for_device(actions.safe), period_s, ramp_s, silence_s)
    except BadInput:
        close_device(device)
        raise


def _numbers(space: Space[Any], reading: Any) -> list[float]:
    """As they read. Gymnasium's `flatten` would turn a whole number into zeros and a one, which pass most limits."""
    if isinstance(space, Dict):
        return [number for key, part in space.items() for number in _numbers(part, reading[key])]
    if isinstance(space, Tuple):
        return [number for part, value in zip(space, reading, strict=True) for number in _numbers(part, value)]
    return list(map(float, np.ravel(reading)))


def _ranges(space: Space[Any]) -> list[Range]:
    """One for each of `_numbers`."""
    if isinstance(space, Dict | Tuple):
        return [it for part in (space.values() if isinstance(space, Dict) else space) for it in _ranges(part)]
    if isinstance(space, Box):
        lows, highs = space.low, space.high
    elif isinstance(space, Discrete):
        lows, highs = np.array(space.start), np.array(space.start + space.n - 1)
    elif isinstance(space, MultiDiscrete):
        lows, highs = space.start, space.start + space.nvec - 1
    elif isinstance(space, MultiBinary):
        lows, highs = np.zeros(space.shape), np.ones(space.shape)
    else:
        raise BadInput(f"Observations of {space} are not supported. Use Box, Discrete, or a Dict or Tuple of them.")
    return list(zip(lows.astype(float).ravel().tolist(), highs.astype(float).ravel().tolist(), strict=True))


def _inputs(device: Device) -> list[Channel]:
    space = device.observation_space
    ranges = _ranges(space)
    if isinstance(space, Dict):
        names = [key for key, part in space.items() for _ in _ranges(part)]
    else:
        names = list(map(str, range(len(ranges))) if device.channels is None else device.channels)
    if len(names) != len(ranges):
        raise BadInput(f"The device's `channels` has {len(names)} names, but an observation has {len(ranges)} numbers.")
    return [Channel(name, "", low, high) for name, (low, high) in zip(names, ranges, strict=True)]
