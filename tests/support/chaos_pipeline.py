"""The marking agent of `chaos` as three stages, whose weights hand on the serial number of the newest reading."""

import numpy as np

from midstride import Agent, Choice
from midstride.actors.nets.network import mlp, size
from midstride.actors.perception.normaliser import Statistics
from midstride.actors.pipeline.layers import PipelinePolicy
from midstride.actors.pipeline.layout import Pipeline
from midstride.runtime.durations import nanos

from support import chaos

STAGES = ("stage-1", "stage-2", "stage-3")


class Marker(chaos.Marker):
    def draw(self, weights, head, rng):
        return Choice(np.float32(self.choose(weights, head, rng).action))


class Scribe(chaos.Scribe):
    def __init__(self, diverges_at, layout):
        super().__init__(diverges_at)
        self.network = {"network": np.zeros(size(layout), np.float32), "normaliser": Statistics(1, False).normaliser}
        self.network["network"][layout["start"] + layout["inputs"] - 1] = 1  # each layer copies its last input

    def observe(self, step):
        super().observe(step)
        if step.number:
            seen, state = step.choice.extras.astype(int).tolist(), int(step.state[0])
            episodes = {chaos.log.readings[reading].episode for reading in (*seen, state)}
            true = len(episodes) == 1 and seen == sorted(seen) and seen[-1] == step.choice.action[0] <= state
            chaos.log.require("lags", true, step)

    def weights(self):
        return super().weights() | self.network


def marking(problem, rng, variant, layer_periods, diverges_at=None):
    layout, layer_s = mlp(1, (1, 1), 1, skip=int(variant == "skip")), layer_periods * problem.period_s
    pipeline = Pipeline(variant, layout, "network", nanos(problem.period_s), nanos(layer_s))
    policy = PipelinePolicy(pipeline, Marker())
    return Agent(policy, Scribe(diverges_at, layout), policy, pipeline.latency_ns / 1e9, pipeline)


def changes(rng, period_ms):
    """A variant, a layer time and a grouping, with an expiry that all of them fit in."""
    return {
        "agent.kind": "support.chaos_pipeline:marking",
        "agent.options.variant": rng.choice(("sequential", "parallel", "skip")),
        "agent.options.layer_periods": rng.choice((0, 0.4, 1)),
        "run.placement": rng.choice(("separate", "agent-thread", "inline", {"stage-2": "a", "stage-3": "a"})),
        "world.expiry": f"{period_ms * rng.choice((7, 20))}ms",
    }
