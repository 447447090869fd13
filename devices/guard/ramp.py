"""Clips actions to their limits, and limits their slew rate."""

from collections.abc import Sequence
from math import inf

from midstride.devices.guard.channels import Channel
from midstride.runtime.errors import BadInput

RAMP_S = 0.1
"""On hardware, by default."""


class Ramp:
    """Moves each output from rest to its limit in no less than `ramp_s`. With a `ramp_s` of 0 it only clips.

    The step to rest is never slowed, but it is no short cut for a reversal: the motor still turns, and driving against
    it at once would draw more than a jam does. So the outputs stay at rest until a ramp would have got there.
    """

    def __init__(self, outputs: Sequence[Channel], period_s: float, ramp_s: float) -> None:
        for output in outputs:
            if not (-inf < output.low <= output.rest <= output.high < inf and output.low < output.high):
                raise BadInput(
                    f"The limits leave {output.name} the range {output.low:g} to {output.high:g}. "
                    f"It must be finite, not empty, and include the safe value {output.rest:g}."
                )
        self._outputs = outputs
        self._steps = [_step_per_period(output, period_s, ramp_s) for output in outputs]
        self.rest = [output.rest for output in outputs]
        self._period_start = self.rest
        """The outputs from which this period's step is measured."""
        self.applied = self.rest
        self._wanted = self.rest
        self._written = True
        self._winding_down: list[float] | None = None
        """After a step to rest: where the outputs would be by now, had they ramped there."""

    def admit(self, action: list[float]) -> list[float]:
        """What may be applied of a finite action. More calls within one period do not speed the ramp."""
        self._wanted = action
        self._written = True
        if action == self.rest:
            self._step_to_rest()
            return self.rest
        allowed = [
            min(max(wanted, start - step, output.low), start + step, output.high)
            for wanted, start, step, output in zip(action, self._period_start, self._steps, self._outputs, strict=True)
        ]
        if self._winding_down is not None:
            allowed = [
                min(max(value, min(position - step, rest)), max(position + step, rest))
                for value, position, step, rest in zip(allowed, self._winding_down, self._steps, self.rest, strict=True)
            ]
        self.applied = allowed
        return allowed

    def tick(self) -> list[float] | None:
        """Begin a period. If the last one had no write, the standing action goes on, and this is what to apply."""
        self._period_start = self.applied
        if self._winding_down is not None:
            self._wind_down(self._winding_down)
        standing = None if self._written else self.admit(self._wanted)
        self._written = False
        return standing

    def stop(self) -> None:
        self.admit(self.rest)

    def forget_motion(self) -> None:
        """Nothing moves any more, as after a simulator's reset."""
        self._winding_down = None

    def _step_to_rest(self) -> None:
        if self._winding_down is None and self._period_start != self.rest:
            self._winding_down = self._period_start
        self.applied = self.rest
        self._period_start = self.rest

    def _wind_down(self, positions: list[float]) -> None:
        moved = [
            min(max(applied, position - step), position + step)
            for applied, position, step in zip(self.applied, positions, self._steps, strict=True)
        ]
        self._winding_down = None if moved == self.applied else moved


def _step_per_period(output: Channel, period_s: float, ramp_s: float) -> float:
    if not ramp_s:
        return inf
    return max(output.high - output.rest, output.rest - output.low) * period_s / ramp_s
