"""The keys of `summary.json`, which is also `Result.summary`. Totals span all resumes of a run."""

from typing import NotRequired, TypedDict

QuantilesUs = dict[str, float | None]
"""Microseconds by name: `p50`, `p99` and `max`. None before the first sample."""


class WorkerSummary(TypedDict):
    host: str | None
    pid: int | None
    restarts: int
    granted: NotRequired[str]
    """The priority and cores that the operating system gave it. Only on the wall clock."""
    waiting_for: NotRequired[str]
    """What it needs, while no host of the cluster offers that."""


class BestCheckpoint(TypedDict):
    world_seconds: float
    score: float
    measure: str
    weights_sha256: str


class Summary(TypedDict):
    """The state of a run at one moment."""

    format: int
    status: str
    cause: str | None
    """Why the run failed."""
    steps: int
    episodes: int
    samples: int
    """Transitions that the learner has taken."""
    updates: int
    world_seconds: float
    wall_seconds: float
    on_time: float | None
    """The share of decisions that came in time, from 0 to 1."""
    missed: int
    reaction_us: QuantilesUs
    link_delay_us: dict[str, QuantilesUs]
    weights_sha256: str | None
    best: BestCheckpoint | None
    below_best: str | None
    """A sentence for the user, if the run now does clearly worse than at its best."""
    weights_age_s: float | None
    waiting: str | None
    """What the learner waits for before it makes updates."""
    halted: str | None
    """Why the device is halted."""
    needs_arming: bool
    halt_number: int | None
    power: str | None
    """A sentence on whether the motors hold torque."""
    save_trouble: str | None
    workers: dict[str, WorkerSummary]
    device: dict[str, float]
    """The device's own counters."""
    counts: dict[str, int]
    """Running totals by name. All are whole numbers, except `reward`."""
    notices: list[str]
    """The latest ones. `counts["notices"]` counts them all."""
    checkpoint: NotRequired[str]
    """Only from `eval`: which checkpoint was evaluated."""


def reward_per_second(summary: Summary) -> float:
    """Over the whole run, in world time."""
    return summary["counts"].get("reward", 0) / (summary["world_seconds"] or 1)
