"""Reduces an experiment to its world. The agent is the caller's own code, so a stand-in takes its place."""

from numpy.random import Generator

from midstride.actors.policy import Policy, Problem
from midstride.config.load import Draft
from midstride.learners.learner import Agent, Learner
from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.experience import Choice, Transition


def world_only(drafted: Draft) -> Draft:
    """The experiment's world and clock, with an agent and a perception that suit any world and never run."""
    tables = {
        "world": drafted.tables.get("world", {}),
        "agent": {"kind": f"{__name__}:idle_agent"},
        "perception": {"function": f"{__name__}:ignore_observation"},
        "run": {key: value for key, value in drafted.tables.get("run", {}).items() if key == "clock"},
    }
    return Draft(drafted.name, tables, drafted.folder)


def idle_agent(problem: Problem, rng: Generator) -> Agent:
    return Agent(_IdlePolicy(), _IdleLearner())


def ignore_observation(observation: object) -> float:
    return 0.0


class _IdlePolicy(Policy):
    def begin_episode(self) -> None:
        pass

    def choose(self, weights: Arrays, state: Array, rng: Generator) -> Choice:
        return Choice(0)


class _IdleLearner(Learner):
    def observe(self, step: Transition) -> None:
        pass

    def train(self, rng: Generator) -> bool:
        return False

    def weights(self) -> Arrays:
        return {}

    def save(self) -> Arrays:
        return {}

    def restore(self, saved: Arrays) -> None:
        pass
