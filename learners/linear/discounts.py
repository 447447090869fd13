"""The discount γ and the trace decay λ of a step, from how long it lasted in world time."""

from dataclasses import dataclass
from math import exp

from midstride.runtime.experience import Transition


@dataclass(frozen=True, slots=True)
class Timing:
    """A linear learner's time constants, in seconds."""

    period_s: float
    horizon_s: float
    """γ is exp(-elapsed / horizon_s)."""
    trace_s: float = 0.0
    """λ is exp(-elapsed / trace_s), and 0 makes one-step updates."""
    delay_s: float = 0.0
    """How long after an action its eligibility trace should be highest."""
    by_clock: bool = True
    """False takes every step to last one period, as conventional agents do."""

    def decays(self, step: Transition) -> tuple[float, float, float]:
        """The step's duration in seconds, its γ, which is 0 if it terminated, and its λ."""
        elapsed_s = step.elapsed_s if self.by_clock else self.period_s
        discount = 0.0 if step.terminated else exp(-elapsed_s / self.horizon_s)
        trace_decay = exp(-elapsed_s / self.trace_s) if self.trace_s else 0.0
        return elapsed_s, discount, trace_decay
