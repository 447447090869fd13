"""The kinds of `[agent]`.

Each has one file here, with its keys and its builder, and one line in `KINDS`. Compiled code takes long to import,
so those files import it only inside the methods that need it.
"""

from midstride.config.agents.actor_critic import ActorCriticSettings
from midstride.config.agents.dqn import DqnSettings
from midstride.config.agents.monte_carlo import MonteCarloSettings
from midstride.config.agents.planning import MctsSettings
from midstride.config.agents.sac import SacSettings
from midstride.config.agents.td import TdSettings
from midstride.config.agents.temporl import TemporlSettings
from midstride.config.settings import AgentSettings

KINDS: dict[str, type[AgentSettings]] = {
    "sac": SacSettings,
    "dqn": DqnSettings,
    "sarsa": TdSettings,
    "expected-sarsa": TdSettings,
    "q-learning": TdSettings,
    "monte-carlo": MonteCarloSettings,
    "actor-critic": ActorCriticSettings,
    "temporl": TemporlSettings,
    "mcts": MctsSettings,
}
