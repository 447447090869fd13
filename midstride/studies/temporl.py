"""TempoRL against Q-learning on three grids (Biedenkapp et al.), and on SAC against SAC on Pendulum."""

import numpy as np

from midstride.commands import evaluate
from midstride.studies.lab import Lab, curve

PUBLISHED = {  # the authors' 100 seeds: reward AUC and decisions
    "cliff": {"Q-learning": (0.923, 27.9), "TempoRL": (0.994, 5.2)},
    "bridge": {"Q-learning": (0.749, 49.5), "TempoRL": (0.972, 5.0)},
    "zigzag": {"Q-learning": (0.565, 83.6), "TempoRL": (0.915, 7.9)},
}
AGENTS: dict[str, dict[str, str]] = {"Q-learning": {"agent.kind": "q-learning", "agent.trace": "0s"}, "TempoRL": {}}


def conduct(lab: Lab) -> None:
    _grids(lab)
    _pendulum(lab)


def _grids(lab: Lab) -> None:
    titles = [f"{grid}: greedy {what}" for what in ("return", "decisions") for grid in PUBLISHED]
    panels = lab.panels(*((title, "episode") for title in titles))
    episodes = lab.pick(300, 10_000, 10_000)
    # Evaluations teach nothing, so making fewer of them only samples the same curve more coarsely.
    common = {"agent.epsilon_episodes": episodes, "run.evaluate_every": lab.pick(10, 10, 1)}
    variants = {f"{grid} {agent}": {"world.layout": grid} | AGENTS[agent] for grid in PUBLISHED for agent in AGENTS}
    trials = lab.sweep("grids", "temporl-grid", variants, lab.pick(2, 10, 100), episodes=episodes, set=common)
    for column, (grid, published) in enumerate(PUBLISHED.items()):
        areas = {}
        decisions = {}
        for agent, (their_area, their_decisions) in published.items():
            seeds = trials[f"{grid} {agent}"]
            returns = np.array([[row.reward for row in trial.evaluations] for trial in seeds])
            counts = np.array([[row.decisions for row in trial.evaluations] for trial in seeds])
            areas[agent] = lab.row(f"{grid}, {agent}: reward AUC", (returns.mean(1) + 1) / 2, str(their_area)).mean
            decisions[agent] = lab.row(f"{grid}, {agent}: decisions", counts.mean(1), str(their_decisions)).mean
            across = [row.episode for row in seeds[0].evaluations]
            curve(panels[column], agent, returns, across)
            curve(panels[3 + column], agent, counts, across)
        saved = 1 - decisions["TempoRL"] / decisions["Q-learning"]
        close = areas["TempoRL"] >= published["TempoRL"][0] - 0.02
        lab.finding(f"{grid}: TempoRL's AUC is within 0.02 of the authors', or better", close)
        lab.finding(f"{grid}: about 80% fewer decisions, or better (measured: {saved:.0%})", saved >= 0.75)


def _pendulum(lab: Lab) -> None:
    variants = {"SAC": {"agent.kind": "sac"}, "TempoRL": {"agent.kind": "temporl"}}
    steps = lab.pick(400, 6000, 10_000)
    common = {"agent.updates_per_step": lab.pick(1, 5, 20)}
    trials = lab.sweep("pendulum", "Pendulum-v1", variants, lab.pick(2, 3, 10), steps=steps, set=common)
    returns = {}
    decisions = {}
    for agent, seeds in trials.items():  # a seed's evaluation starts from the same states for both agents
        greedy = [evaluate.eval(trial.folder, episodes=lab.pick(2, 30, 100), quiet=True).episodes for trial in seeds]
        rewards, counts = np.array([[(row.reward, row.decisions) for row in rows] for rows in greedy]).mean(1).T
        returns[agent] = lab.row(f"Pendulum, {agent}: greedy return", rewards).mean
        expected = "100 or fewer" if agent == "TempoRL" else ""
        decisions[agent] = lab.row(f"Pendulum, {agent}: decisions", counts, expected).mean
    lab.finding("Pendulum: the skip head at least halves the decisions", decisions["TempoRL"] <= decisions["SAC"] / 2)
    # Returns are negative, so 10% worse is 1.1 times.
    lab.finding("Pendulum: its return is within 10% of SAC's, or better", returns["TempoRL"] >= 1.1 * returns["SAC"])
