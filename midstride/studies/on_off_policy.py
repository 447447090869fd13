"""On-policy and off-policy learning: cliff walking, and Monte Carlo with importance sampling."""

import numpy as np
from matplotlib.axes import Axes

from midstride.devices.sim.grid import Grid
from midstride.runtime.arrays import Array
from midstride.studies.lab import Lab, curve, last_checkpoint

EXPECTED = {"sarsa": "about −28", "q-learning": "about −50", "expected-sarsa": ""}
MAP = ["S.G", "X.."]
DISCOUNT = 0.9
TARGET_EPSILON = 0.4
RIGHT = 2
"""The action."""


def exact_values() -> Array:
    """The action values of the best ε-greedy policy on MAP, by value iteration."""
    grid = Grid(MAP)
    rewards, ends = np.array([(cell.reward, cell.terminated) for cell in grid.arrivals]).T
    q = np.zeros((len(rewards), 4))
    for _ in range(500):
        values = (1 - TARGET_EPSILON) * q.max(1) + TARGET_EPSILON * q.mean(1)
        q = (rewards + DISCOUNT * (1 - ends) * values)[grid.neighbours]
    return q


def conduct(lab: Lab) -> None:
    cliff, errors = lab.panels(
        ("Cliff walking: return while exploring", "episode"), ("Off-policy Monte Carlo: error", "episodes")
    )
    _cliff_walking(lab, cliff)
    _importance_sampling(lab, errors)


def _cliff_walking(lab: Lab, cliff: Axes) -> None:
    variants = {kind: {"agent.kind": kind} for kind in EXPECTED}
    trials = lab.sweep(
        "cliff",
        "cliff-walking",
        variants,
        lab.pick(2, 20, 50),
        set={"run.evaluate_every": 500, "world.time_limit": "100s"},
    )
    online = {}
    for kind, runs in trials.items():
        returns = np.array([trial.returns for trial in runs])
        online[kind] = lab.row(f"{kind}: return, episodes 101 to 500", returns[:, 100:].mean(1), EXPECTED[kind]).mean
        curve(cliff, kind, returns)
    cliff.set_ylim(-100, 0)
    greedy = lab.row(
        "q-learning: greedy return", [trial.evaluations[-1].reward for trial in trials["q-learning"]], "−13"
    ).mean
    lab.finding("SARSA is within 10% of −28", abs(online["sarsa"] / -28 - 1) < 0.1)
    lab.finding("Q-learning is within 10% of −50", abs(online["q-learning"] / -50 - 1) < 0.1)
    lab.finding("Q-learning's greedy path returns −13", greedy == -13)


def _importance_sampling(lab: Lab, errors: Axes) -> None:
    agent = {"kind": "monte-carlo", "epsilon": 1, "target_epsilon": TARGET_EPSILON, "step_size": 0}
    horizon = f"{-Grid.period_s / np.log(DISCOUNT):.9f}s"
    target = {"world": {"kind": "grid", "map": MAP}, "agent": agent | {"horizon": horizon}}
    lengths = lab.pick([30, 300], [30, 300, 3000], [30, 300, 3000, 30_000])
    samplings = ("ordinary", "weighted")
    variants = {f"{kind} {n}": {"agent.sampling": kind, "run.episodes": n} for kind in samplings for n in lengths}
    trials = lab.sweep("sampling", target, variants, lab.pick(2, 10, 100))
    exact = exact_values()[0, RIGHT]
    for sampling in samplings:
        values = np.array(
            [[last_checkpoint(trial).weights["q"][0, RIGHT] for trial in trials[f"{sampling} {n}"]] for n in lengths]
        )
        last = lab.row(
            f"{sampling} sampling: Q(start, right) after {lengths[-1]:,} episodes", values[-1], f"{exact:.4f}, exactly"
        )
        error = np.sqrt(((values - exact) ** 2).mean(1))
        lab.row(f"{sampling} sampling: its root mean square error", error[-1])
        errors.loglog(lengths, error, marker="o", label=f"{sampling} sampling")
        converges = abs(last.mean - exact) < 0.02 and error[-1] < error[0] / 4
        lab.finding(f"Monte Carlo with {sampling} sampling converges to within 0.02 of the exact value", converges)
    errors.legend(fontsize=8, frameon=False)
