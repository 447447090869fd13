"""Checks the user's `[world.limits]` against the channels that a sketch declares."""

from collections.abc import Mapping

from midstride.devices.guard.channels import Channel, limited_inputs, limited_outputs, refuse_unknown
from midstride.devices.guard.reach import UNBOUNDED, Range, refuse_unreachable, show_limit
from midstride.devices.guard.stall import StallLimit
from midstride.runtime.errors import BadInput

_UNITS_THAT_NEED_LIMITS = ("rad/s", "m/s", "A", "degC")
_STALL_CURRENT = "stall_current"
_USUAL_RANGES: dict[str, Range] = {
    "A": (-40, 40),
    "V": (-400, 400),
    "degC": (-110, 110),
    "rad/s": (-1000, 1000),
    "m/s": (-30, 30),
}
"""By unit, for an input that declares no range: more than a small robot reaches."""


class BoardLimits:
    """The board's channels with the limits on them. Raises BadInput if a limit is missing, unknown or out of reach."""

    def __init__(self, inputs: list[Channel], outputs: list[Channel], limits: Mapping[str, Range]) -> None:
        if not outputs:
            raise BadInput("The sketch declares no output, so there is nothing to learn. Add one with host.output().")
        self._limits = limits
        self.unchecked: list[str] = []
        """The limits on channels that declare no range."""
        names = [channel.name for channel in inputs + outputs]
        refuse_unknown(limits, list(dict.fromkeys([*names, _STALL_CURRENT])))
        self._refuse_missing(outputs + [channel for channel in inputs if channel.unit in _UNITS_THAT_NEED_LIMITS])
        for channel in inputs + outputs:
            if channel.name in limits:
                self._check_reach(channel.name, channel)
        self.inputs = limited_inputs(inputs, limits)
        self.outputs = limited_outputs(outputs, limits)
        self.stall_limits: list[StallLimit] = []
        if _STALL_CURRENT in limits and _STALL_CURRENT not in names:
            self.stall_limits = self._pair_motors(inputs)

    def _refuse_missing(self, needed: list[Channel]) -> None:
        missing = [
            f"{channel.name} ({channel.unit})" if channel.unit else channel.name
            for channel in needed
            if channel.name not in self._limits
        ]
        if missing:
            raise BadInput(
                f"Hardware moves only with limits set. In [world.limits], give [low, high] for: {', '.join(missing)}."
            )

    def _check_reach(self, key: str, channel: Channel) -> None:
        """Check the limit under `key` against this channel's range."""
        reach = (channel.low, channel.high)
        advice = "If the robot does reach further, widen that range in the sketch."
        if reach == UNBOUNDED:
            self.unchecked.append(key)
            reach = _USUAL_RANGES.get(channel.unit, UNBOUNDED)
            advice = (
                "That range is assumed. If the robot does reach further, declare its own in the sketch, as "
                "host.input(name, unit, &value, low, high), with the library that `midstride init arduino` writes."
            )
        refuse_unreachable(key, self._limits[key], reach, channel.unit, advice)

    def _pair_motors(self, inputs: list[Channel]) -> list[StallLimit]:
        """The first current goes with the first speed, and so on."""
        currents = [index for index, channel in enumerate(inputs) if channel.unit == "A"]
        speeds = [index for index, channel in enumerate(inputs) if channel.unit in ("rad/s", "m/s")]
        if not currents or len(currents) != len(speeds):
            raise BadInput(
                "`stall_current` needs one input in A and one in rad/s or m/s for each motor, but the sketch has "
                f"{len(currents)} and {len(speeds)}. Declare them, or remove that limit."
            )
        low, amperes = self._limits[_STALL_CURRENT]
        if low not in (0, -amperes):
            raise BadInput(f"`stall_current` is {show_limit((low, amperes))}. Give one positive number, in amperes.")
        for index in currents:
            self._check_reach(_STALL_CURRENT, inputs[index])
        return [StallLimit(current, speed, amperes) for current, speed in zip(currents, speeds, strict=True)]
