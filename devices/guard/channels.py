"""A robot's named inputs and outputs, and the user's limits on them."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from midstride.devices.device import DeviceFault
from midstride.devices.guard.reach import UNBOUNDED, Range
from midstride.runtime.errors import BadInput


class Channel(NamedTuple):
    """One number that a robot reports or takes."""

    name: str
    unit: str = ""
    low: float = -inf
    high: float = inf
    rest: float = 0.0
    """For an output: the value at which nothing is driven."""

    @property
    def joint(self) -> str:
        """The "elbow" of "elbow.speed". Empty for a board's channel."""
        return self.name.rpartition(".")[0]

    @property
    def quantity(self) -> str:
        """The "speed" of "elbow.speed"."""
        return self.name.rpartition(".")[2]


def limited_outputs(outputs: Sequence[Channel], limits: Mapping[str, Range]) -> list[Channel]:
    """The outputs, each with its range cut down to the user's limit on it."""
    limited = []
    for output in outputs:
        low, high = limits.get(output.name, UNBOUNDED)
        limited.append(output._replace(low=max(low, output.low), high=min(high, output.high)))
    return limited


def limited_inputs(inputs: Sequence[Channel], limits: Mapping[str, Range]) -> list[Channel]:
    """The inputs, each with the user's limit as its range. A reading past its declared range alone is no fault."""
    return [Channel(channel.name, channel.unit, *limits.get(channel.name, UNBOUNDED)) for channel in inputs]


def refuse_unknown(limits: Mapping[str, Range], names: Sequence[str]) -> None:
    for name in limits:
        if name not in names:
            raise BadInput(
                f"[world.limits] names {name!r}, which this device does not have. It has: {', '.join(names)}."
            )


def action_box(outputs: Sequence[Channel], shape: tuple[int, ...] = (-1,)) -> Box:
    low = np.array([output.low for output in outputs], np.float32)
    high = np.array([output.high for output in outputs], np.float32)
    return Box(low.reshape(shape), high.reshape(shape))


class InputLimits:
    """Checks readings against their channels' ranges."""

    def __init__(self, inputs: Sequence[Channel]) -> None:
        self._limited = [
            (index, channel.low, channel.high, channel)
            for index, channel in enumerate(inputs)
            if (channel.low, channel.high) != UNBOUNDED
        ]

    def check(self, values: Sequence[float]) -> None:
        """Raises DeviceFault if a limited value is out of range, or NaN. `values` has a number for each input."""
        for index, low, high, channel in self._limited:
            if not low <= values[index] <= high:
                reading = f"{values[index]:.4g} {channel.unit}".rstrip()
                raise DeviceFault(
                    f"{channel.name} reads {reading}, outside its limits of {low:.4g} to {high:.4g}. "
                    "Remove the cause, or widen the limit if that is safe."
                )
