"""Reaction to random events, against Sutton's formula, for an agent that acts first and one that learns first."""

import time

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator

from midstride.actors.policy import Policy, Problem
from midstride.devices.device import Device, Sample
from midstride.learners.learner import Agent, Learner
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.durations import MILLISECOND, Nanos
from midstride.runtime.experience import Choice, Transition
from midstride.studies.lab import Lab

SENSOR_MS = 3
CYCLE_MS = 20
ACT_MS = 3
LEARN_MS = 10
MOTOR_MS = 4


class Lamp(Device):
    """Lights at a random moment. Pressing the button then ends the episode, with minus the milliseconds it took."""

    hardware = False

    def __init__(self) -> None:
        self.observation_space = Discrete(2)
        self.action_space = Discrete(2)

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._lit_at = now + int(rng.uniform(2, 3) * CYCLE_MS * MILLISECOND)  # after the first cycle, at any phase
        self._pressed_at: Nanos | None = None

    def write(self, now: Nanos, action: int) -> None:
        if action and self._pressed_at is None:
            self._pressed_at = now

    def read(self, now: Nanos) -> Sample:
        if self._pressed_at is None:
            return Sample(int(now >= self._lit_at))
        return Sample(1, (self._lit_at - self._pressed_at) / MILLISECOND, terminated=True)

    def halt(self) -> None:
        pass


def _keep_busy(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


class ReflexPolicy(Policy):
    """Presses when the lamp is lit. The virtual clock charges `choose_s`, and with `really` it is truly spent."""

    choose_s = ACT_MS / 1e3

    def __init__(self, really: bool) -> None:
        self._busy_s = self.choose_s if really else 0.0

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        _keep_busy(self._busy_s)
        return Choice(int(state[1]))


class BusyLearner(Learner):
    """Takes `train_s` for each step, in the same way, and learns nothing."""

    train_s = LEARN_MS / 1e3
    updates = 0

    def __init__(self, really: bool) -> None:
        self._busy_s = self.train_s if really else 0.0

    def observe(self, step: Transition) -> None:
        pass

    def train(self, rng: Generator) -> bool:
        _keep_busy(self._busy_s)
        self.updates += 1
        return False

    def weights(self) -> Weights:
        return {}

    def save(self) -> Arrays:
        return {}

    def restore(self, saved: Arrays) -> None:
        pass


def reflex(problem: Problem, rng: Generator, really: bool) -> Agent:
    return Agent(ReflexPolicy(really), BusyLearner(really))


def conduct(lab: Lab) -> None:
    world = {"kind": Lamp, "period": f"{CYCLE_MS}ms", "sensor_delay": f"{SENSOR_MS}ms", "motor_delay": f"{MOTOR_MS}ms"}
    target = {
        "world": world,
        "agent": {"kind": reflex},
        "perception": {"actions": 0},
        "run": {"placement": "agent-thread"},
    }
    variants = {"acting first": {}, "learning first": {"agent.learn_first": True}}
    clocks = ("virtual", "wall") if lab.wall else ("virtual",)
    panels = lab.panels(*((f"Share of events answered, {clock} clock", "ms after the event") for clock in clocks))
    for clock, axes in zip(clocks, panels, strict=True):
        events = lab.pick(30, 300, 2000)
        really = {"agent.options": {"really": clock == "wall"}}
        trials = lab.sweep(clock, target, variants, 1, episodes=events, clock=clock, set=really)
        means = {}
        for order, (trial,) in trials.items():
            formula = SENSOR_MS + CYCLE_MS / 2 + ACT_MS + MOTOR_MS
            if order == "learning first":
                formula += LEARN_MS
            reactions = -np.array(trial.returns)
            means[order] = lab.row(f"{clock} clock, {order}: reaction in ms", reactions, f"{formula:g}")
            lab.finding(
                f"{clock} clock, {order}: within 10% of the formula", abs(means[order].mean / formula - 1) < 0.1
            )
            line = axes.ecdf(reactions, label=order)
            axes.axvline(formula, color=line.get_color(), linestyle=":")
        axes.legend(fontsize=8, frameon=False, title="dotted: the formula's mean", title_fontsize=8)
        lab.finding(f"{clock} clock: acting first reacts sooner", means["learning first"].above(means["acting first"]))
