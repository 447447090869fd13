"""The Critterbot paper's three measures, from a run's episodes."""

import numpy as np

from midstride.commands.sweep.results import Trial
from midstride.devices.sim.critterbot import COST_PER_S
from midstride.runtime.arrays import Array

MEASURES = ("return", "current, Σ(i/30)² per 10 ms", "duration in ms")


def measures(trials: list[Trial], period_s: float) -> dict[str, Array]:
    """Each of shape (runs, episodes). The current is the part of the cost that the duration does not explain."""
    returns = np.array([trial.returns for trial in trials])
    seconds = np.array([[row.steps for row in trial.episodes] for trial in trials]) * period_s
    return dict(zip(MEASURES, (returns, 2 * (-returns - COST_PER_S * seconds), 1e3 * seconds), strict=True))
