"""The kinds of `[agent]`."""

from midstride.config.agents.linear import ActorCriticSettings, MonteCarloSettings, TdSettings
from midstride.config.agents.pipelines import PipelinedDqn, PipelinedSac
from midstride.config.agents.planning import MctsSettings
from midstride.config.agents.temporl import TemporlSettings
from midstride.config.settings import AgentSettings

KINDS: dict[str, type[AgentSettings]] = {
    "sac": PipelinedSac,
    "dqn": PipelinedDqn,
    "sarsa": TdSettings,
    "expected-sarsa": TdSettings,
    "q-learning": TdSettings,
    "monte-carlo": MonteCarloSettings,
    "actor-critic": ActorCriticSettings,
    "temporl": TemporlSettings,
    "mcts": MctsSettings,
}
