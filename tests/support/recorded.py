"""Small recorded runs, and agents that are hard to replay."""

import random

import numpy as np

from midstride import Agent, Choice

from support import toys

AGENTS = {
    "sac": (
        "Pendulum-v1",
        {"agent.updates_per_step": 1, "agent.hidden": 16, "agent.batch": 8, "agent.replay_size": 500},
    ),
    "actor-critic": ("critterbot", {"agent.kind": "actor-critic", "perception.tiles": 3, "perception.tilings": 2}),
    "pipeline": (
        "Pendulum-v1",
        {
            "agent.pipeline": "skip",
            "agent.layer_time": "50ms",
            "agent.updates_per_step": 1,
            "agent.hidden": [16, 16],
            "agent.batch": 8,
            "agent.replay_size": 500,
        },
    ),
    "planner": ("CartPole-v1", {"agent.kind": "mcts", "agent.budget": 8, "agent.hidden": 16, "agent.replay_size": 500}),
}


SMALL = {"agent.updates_per_step": 1, "agent.hidden": 16, "agent.batch": 8, "agent.replay_size": 500}
EVERY_AGENT = AGENTS | {
    "dqn": ("CartPole-v1", SMALL),
    "sequential": ("CartPole-v1", SMALL | {"agent.pipeline": "sequential", "perception.actions": 1}),
    "deep-temporl": ("Pendulum-v1", SMALL | {"agent.kind": "temporl"}),
    "tiles": ("mountain-car", {"perception.tiles": 3, "perception.tilings": 2}),
    "table": ("cliff-walking", {}),
    "temporl": ("temporl-grid", {}),
    "monte-carlo": ({"world": {"kind": "grid"}, "agent": {"kind": "monte-carlo"}}, {}),
}


def record(out, changes=None, target=None, **options):
    """A virtual run with every call recorded."""
    return toys.play({"run.replayable": True} | (changes or {}), target, out=out, **options)


def record_agent(name, out, changes=None, **options):
    target, own = EVERY_AGENT[name]
    return record(out, own | (changes or {}), target, **options)


class Noisy(toys.Counter):
    """Its readings do not compress, so a recording soon reaches a small bound."""

    observation_space = toys.Box(-1, 1, (256,))

    def reset(self, now, rng):
        super().reset(now, rng)
        self.rng = rng

    def read(self, now):
        return super().read(now)._replace(observation=self.rng.uniform(-1, 1, 256))


class Wandering:
    """Each action depends on every earlier state, draw and set of weights."""

    def __init__(self, unseeded_at):
        self.level, self.choices, self.unseeded_at = 0.0, 0, unseeded_at

    def begin_episode(self):
        pass

    def choose(self, weights, state, rng):
        self.choices += 1
        draw = random.random() if self.choices == self.unseeded_at else rng.random()
        self.level = float(np.sin(self.level + state[0] + draw + weights["seen"][0]))
        return Choice([self.level])


class SavingWandering(Wandering):
    def save(self):
        return {"memory": np.array([self.level, self.choices])}

    def restore(self, saved):
        self.level, self.choices = saved["memory"].tolist()


class Forgetting(Wandering):
    """It has no `save`, and its state lasts for one episode."""

    def begin_episode(self):
        self.level = 0.0


class Stateless(Wandering):
    def choose(self, weights, state, rng):
        return Choice([np.sin(state[0] + rng.random() + weights["seen"][0])])


class Counting(Wandering):
    """It has no `save`, and its state lasts for the whole run."""

    def choose(self, weights, state, rng):
        self.choices += 1
        return Choice([np.sin(self.choices)])


class FailingToSave(SavingWandering):
    def save(self):
        raise NotImplementedError("not yet")


POLICIES = {kind.__name__: kind for kind in (Counting, SavingWandering, Forgetting, Stateless, FailingToSave)}


class Unseeded(toys.Listener):
    def weights(self):
        return {"seen": self.seen, "unused": np.array([random.random()])}


def wandering(problem, rng, unseeded_at=None, unseeded_learner=False, policy="SavingWandering"):
    return Agent(POLICIES[policy](unseeded_at), Unseeded() if unseeded_learner else toys.Listener())


def wanderer(device="support.toys:Counter", **options):
    return {
        "world": {"kind": device, "options": {"length": 50}},
        "agent": {"kind": "support.recorded:wandering", "options": options},
    }


def midstride_command(*arguments):
    from typer.testing import CliRunner

    from midstride.cli import app

    return CliRunner().invoke(app, list(map(str, arguments)))


class DictReader(toys.Echo):
    def choose(self, weights, state, rng):
        return super().choose(weights, state["parts.1"][0], rng)


def reading_dicts(problem, rng):
    """For `toys.Nested` with dict states."""
    return Agent(DictReader(0.1, 1), toys.Listener())
