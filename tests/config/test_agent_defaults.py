"""The documented defaults of every agent. Stored experiments and users' results depend on them."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from midstride import Problem
from midstride.config.agents import KINDS
from midstride.config.settings import AgentSettings

NETWORK = {"hidden": [64, 64], "layer_norm": True, "batch": 100, "step_size": 0.001, "warmup": 100}
OFF_POLICY = NETWORK | {"target_rate": 0.02, "pipeline": "instant", "layer_time": "0s"}
SAC = OFF_POLICY | {"updates_per_step": 20, "n_step": 1, "actor_every": 2, "temperature": 0.1, "entropy": -1}
DQN = OFF_POLICY | {"updates_per_step": 4, "n_step": 3, "epsilon": 0.05, "epsilon_steps": 1000, "table": False}
TRACES = {"trace_delay": "0s", "by_clock": True, "boredom": 0}
TD = TRACES | {"epsilon": 0.1, "step_size": 0.3, "initial_value": 0}
SEARCH = {"budget": "adaptive", "least": 32, "most": 256, "exploration": 0.05, "exploration_steps": 1000}
DEFAULTS = {
    "sac": SAC,
    "dqn": DQN,
    "sarsa": TD,
    "expected-sarsa": TD,
    "q-learning": TD,
    "monte-carlo": {"epsilon": 0.1, "step_size": 0.05, "initial_value": 0},
    "actor-critic": TRACES | {"step_size": 0.1, "critic_step_size": 1, "average_reward_step_size": 0},
    "temporl": {"max_hold": 7},
    "mcts": NETWORK | SEARCH | {"batch": 32, "updates_per_step": 1, "replay_size": 500},
}


def own_keys(settings):
    return settings.model_dump(mode="json", exclude_none=True, exclude=set(AgentSettings.model_fields))


@pytest.mark.parametrize("kind", KINDS)
def test_defaults(kind):
    assert own_keys(KINDS[kind](kind=kind)) == DEFAULTS[kind]


@pytest.mark.parametrize(
    ("space", "defaults"), [(Box(-1, 1, (6,)), SAC | {"step_size": 0.0005, "curiosity": 0}), (Discrete(2), DQN)]
)
def test_defaults_of_deep_temporl(space, defaults):
    problem = Problem(3, space, 0.1, 1.0, discrete_observations=True)
    builder = KINDS["temporl"]().resolved(problem).builder(problem, np.random.default_rng(0))
    assert own_keys(builder.base.keys) == defaults
    assert (builder.decision_cost, builder.hold_epsilon) == (0.1, 0.2)


def test_defaults_of_tabular_temporl():
    builder = KINDS["temporl"]().builder(Problem(1, Discrete(2), 0.1, 1.0, features=5), np.random.default_rng(0))
    assert own_keys(builder.keys) == {"epsilon": 0.1, "step_size": 0.5}


@pytest.mark.parametrize("kind", KINDS)
def test_no_agent_inherits_another_ones_keys(kind):
    assert KINDS[kind].__bases__ == (AgentSettings,)
