"""The time limits that a run promises to keep under faults, and the outcome of testing them with one fault."""

from dataclasses import dataclass, field

from midstride.running.prepare import Setup
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos, nanos
from midstride.runtime.node import Plan

_NOMINAL_PERIOD_NS = 10 * MILLISECOND


@dataclass(frozen=True)
class Promises:
    """Limits on the time from a fault. The figures given are for a period of 10 ms, and grow with the period."""

    period_ns: Nanos
    expiry_ns: Nanos
    safe_ns: Nanos
    """Until the device has its safe action: 70 ms."""
    acting_ns: Nanos
    """Until a replaced agent acts again: 3 s."""
    learning_ns: Nanos
    """Until a replaced learner learns again: 5 s."""
    world_ns: Nanos
    """Until a replaced world takes commands again: 5 s."""

    @classmethod
    def of(cls, setup: Setup, plan: Plan) -> "Promises":
        period_ns = nanos(setup.problem.period_s)
        expiry_ns = nanos(setup.experiment.world.expiry or 0)
        allowance_ns = 3 * max(0, period_ns - _NOMINAL_PERIOD_NS) + nanos(setup.latency_s)
        return cls(
            period_ns,
            expiry_ns,
            safe_ns=min(expiry_ns + 2 * max(period_ns, _NOMINAL_PERIOD_NS), NEVER),
            acting_ns=plan.nodes["actor"].patience_ns + 2 * SECOND + allowance_ns,
            learning_ns=plan.nodes["learner"].patience_ns + 3 * SECOND + allowance_ns,
            world_ns=5 * SECOND + allowance_ns,
        )

    @property
    def link_fault_ns(self) -> Nanos:
        """How long a fault on a link lasts, so that it meets several messages."""
        return max(SECOND // 2, 10 * self.period_ns)


@dataclass
class Outcome:
    """What was measured during one fault."""

    fault: str
    worker: str
    safe_ms: float | None = None
    """From the fault until the device was in its safe action or halted. None if it had no need to be."""
    recover_s: float | None = None
    samples_lost: int | None = None
    on_time: float | None = None
    """The share of decisions that were on time during a fault under which acting is to go on."""
    broken: list[str] = field(default_factory=list)
    """A phrase for each promise that was broken."""

    @property
    def ok(self) -> bool:
        return not self.broken
