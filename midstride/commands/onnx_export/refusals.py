"""Which policies an ONNX model can hold: one network, from the newest observation alone to an action."""

from gymnasium.spaces import Box

from midstride.config.agents.dqn import DqnSettings
from midstride.config.agents.sac import SacSettings
from midstride.devices.device import AnySpace
from midstride.running.setup import Setup
from midstride.runtime.errors import BadInput

_WHY_NOT = {
    "temporl": "it holds each action for several periods, and a model remembers nothing",
    "mcts": "it searches for each action",
}


def exportable_agent(setup: Setup, device_actions: AnySpace) -> SacSettings | DqnSettings:
    """The agent's settings. Raises BadInput if a model would not act as the agent does."""
    agent, perception = setup.experiment.agent, setup.experiment.perception
    if not isinstance(agent, SacSettings | DqnSettings) or agent.kind not in ("sac", "dqn"):
        raise _refusal(f"the agent {agent.kind}", _WHY_NOT.get(agent.kind, "only sac and dqn are written as networks"))
    if agent.pipeline != "instant":
        raise _refusal("agent.pipeline", "its layers act on observations of different ages")
    if perception.function:
        raise _refusal("perception.function", "it is Python code")
    past = {
        "history": perception.history > 1,
        "actions": perception.actions,
        "applied": perception.applied,
        "age": perception.age,
    }
    for key, used in past.items():
        if used:
            raise _refusal(f"perception.{key}", "the agent's state holds more than the newest observation")
    if isinstance(agent, SacSettings) and not isinstance(device_actions, Box):
        raise _refusal(f"sac with actions of {device_actions}", "its one output must be a Box")
    return agent


def _refusal(what: str, why: str) -> BadInput:
    return BadInput(
        f"Cannot export {what} to ONNX: {why}. Export to policy.npz, and run that with midstride.load_policy."
    )
