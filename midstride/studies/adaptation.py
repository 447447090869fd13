"""AC-S adapts when the suspended Critterbot is lowered to the ground (Degris, Pilarski and Sutton 2012)."""

import numpy as np

from midstride.studies.critterbot import MEASURES, measures
from midstride.studies.lab import Lab, curve, last_checkpoint

LOWERED_AT = 200
"""The episode."""
SIGMA = 40
"""The first standard deviation of the policy's actions."""


def conduct(lab: Lab) -> None:
    variants = {"lowered": {"world.lower_at_episode": LOWERED_AT}, "on the ground throughout": {}}
    episodes = lab.pick(300, 800, 800)
    trials = lab.sweep(
        "runs", "critterbot", variants, lab.pick(3, 20, 20), episodes=episodes, set={"agent.sigma": SIGMA}
    )
    found = {
        name: measures(runs, 0.01) | {"σ": SIGMA * np.array([last_checkpoint(trial).state["sigmas"] for trial in runs])}
        for name, runs in trials.items()
    }
    shown = (*MEASURES, "σ")
    for measure, axes in zip(shown, lab.panels(*((title, "episode") for title in shown), columns=2), strict=True):
        for name in variants:
            curve(axes, name, found[name][measure], bins=episodes // 10)
        axes.axvline(LOWERED_AT + 0.5, color="grey", linewidth=0.8)
        if measure != "σ":
            axes.set_ylim(*sorted([0, 5 * found["lowered"][measure][:, -20:].mean()]))

    returns = found["lowered"]["return"]
    sigmas = found["lowered"]["σ"]
    before = slice(LOWERED_AT - 20, LOWERED_AT)
    after = slice(LOWERED_AT, LOWERED_AT + 20)
    end = slice(-20, None)
    lab.row("σ, 20 episodes before lowering", sigmas[:, before].mean(1))
    lab.row("σ, 20 episodes after", sigmas[:, after].mean(1))
    rise = lab.row("σ, rise", sigmas[:, after].mean(1) - sigmas[:, before].mean(1), "above 0")
    lab.row("σ, last 20 episodes", sigmas[:, end].mean(1))
    lab.row("return, 20 episodes before lowering", returns[:, before].mean(1))
    dip = lab.row("return, 20 episodes after", returns[:, after].mean(1), "falls")
    recovered = lab.row("return, last 20 episodes", returns[:, end].mean(1), "recovers")
    never_lifted = lab.row(
        "return, last 20 episodes, on the ground throughout",
        found["on the ground throughout"]["return"][:, end].mean(1),
    )
    lab.finding("σ rises after the robot is lowered", rise.low > 0)
    lab.finding(
        "The return recovers, to within 10% of a robot that was always on the ground",
        recovered.above(dip) and recovered.mean > 1.1 * never_lifted.mean,  # returns are negative
    )
