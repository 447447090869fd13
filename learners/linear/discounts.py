"""γ and λ from the world's clock."""

from dataclasses import dataclass
from math import exp

from midstride.runtime.experience import Transition


@dataclass(frozen=True, slots=True)
class Timing:
    period_s: float
    horizon_s: float
    trace_s: float = 0.0
    """λ is exp(-elapsed / trace_s), and 0 makes one-step updates."""
    delay_s: float = 0.0
    """How long after an action its trace should be highest."""
    by_clock: bool = True
    """False takes every step to last one period, as conventional agents do."""

    def decays(self, step: Transition) -> tuple[float, float, float]:
        """The step's duration in seconds, its γ, which is 0 if it terminated, and its λ."""
        elapsed_s = step.elapsed_s if self.by_clock else self.period_s
        discount = 0.0 if step.terminated else exp(-elapsed_s / self.horizon_s)
        return elapsed_s, discount, exp(-elapsed_s / self.trace_s) if self.trace_s else 0.0
