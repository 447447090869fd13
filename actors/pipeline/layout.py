"""A pipelined network (Anokhin et al. 2025): its shape, its timing, and each stage's share of the weights.

    state ─→ stage-1 ─→ stage-2 ─→ stage-3 ─→ actor ─→ command
      └─────────────────────┴──────────┘ with `skip`

Whatever the timing, one chain of layers lies behind an action, and each layer of it read at most one state. Those
states travel with the activations, so the learner repeats exactly what was computed with an ordinary forward pass.
"""

from dataclasses import dataclass
from typing import Literal

from midstride.runtime.arrays import Array, Weights
from midstride.runtime.durations import Nanos

Variant = Literal["sequential", "parallel", "skip"]


def stage_name(number: int) -> str:
    return f"stage-{number}"


@dataclass(frozen=True)
class Pipeline:
    """Each layer is a stage, and may run on a worker of its own. Stages are numbered from 1."""

    variant: Variant
    """A "sequential" one finishes one reading before it starts the next. In "parallel", all layers work at once, each
    on a different reading. In "skip", each also reads the newest state."""
    layout: Array
    """The network's, from `mlp`."""
    network: str
    """The name of its parameters among the weights."""
    period_ns: Nanos
    layer_ns: Nanos = 0
    """0: a layer takes as long as its computation."""
    largest_group: int = 1
    """The most stages on one worker, where they take turns."""

    @property
    def depth(self) -> int:
        return len(self.layout)

    @property
    def latency_ns(self) -> Nanos:
        """From the newest reading behind an action to the action."""
        return self.layer_ns * (1 if self.variant == "skip" else self.depth)

    @property
    def stride(self) -> int:
        """Periods from one decision to the next."""
        layers = self.depth if self.variant == "sequential" else self.largest_group
        return max(1, (layers * self.layer_ns + self.period_ns - 1) // self.period_ns)

    @property
    def needed_ns(self) -> Nanos:
        """From a reading until its command is replaced by the next."""
        return self.latency_ns + self.stride * self.period_ns

    @property
    def awaits_commands(self) -> bool:
        """Without a layer time, only the command tells the first stage that a sequential pass is over."""
        return self.variant == "sequential" and not self.layer_ns

    def reads_state(self, number: int) -> bool:
        return number == 1 or self.variant == "skip"

    def first_tick_ns(self, tick_ns: Nanos, duration_ns: Nanos) -> Nanos:
        """The earliest time of the last tick up to `tick_ns + duration_ns`. A tick may be half a period early."""
        return tick_ns + duration_ns // self.period_ns * self.period_ns - self.period_ns // 2

    def share(self, weights: Weights, number: int) -> Weights:
        """Views of what this stage needs. Number 0 is the actor, which gets what no stage does."""
        if not number:
            return {name: array for name, array in weights.items() if name not in (self.network, "normaliser")}
        layer = self.layout[number - 1]
        own = {"layer": weights[self.network][layer["start"] : layer["stop"]]}
        return own | {"normaliser": weights["normaliser"]} if self.reads_state(number) else own
