"""The `[agent]` table of `mcts`, and the choice of its model. Compiled code is imported only when it is built."""

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

from gymnasium.spaces import Discrete
from numpy.random import Generator
from pydantic import Field, PlainSerializer, PlainValidator

from midstride.actors.policy import Problem
from midstride.config.agents.deep import NetworkSettings
from midstride.config.experiment import PerceptionSettings
from midstride.config.load import Draft
from midstride.config.settings import Code, PositiveDuration, Share, WorldSettings
from midstride.config.usercode import load
from midstride.config.worlds.gym import GymSettings
from midstride.devices.device import Device, close_device
from midstride.learners.learner import Agent
from midstride.runtime.durations import format_seconds, parse_seconds
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.actors.planning.mcts import SearchBudget
    from midstride.actors.planning.model import Model
    from midstride.learners.deep.off_policy import Memory

THINKING_SHARE = 0.75
"""Of the time that a command has to be on time. The rest is for the links, and for the machine's jitter."""
MOST_SIMULATIONS, MOST_TREE_BYTES, MOST_PERIODS = 2**18, 2**27, 1000
_FASTEST_SIMULATION_S = 1e-7
_ROOM = 8  # for a kept subtree, in budgets
_RANDOM = "This world's steps are random, and the search takes one draw of each as certain. dqn may do better."
_OWN_MODEL = (
    'Write `step(state, action) -> (next_state, reward, terminated)`, and set agent.model = "my_model.py:step".'
)


def _budget(given: Any) -> int | float | str:
    """Simulations as an int, seconds as a float."""
    text = str(given).strip().lower()
    if text == "adaptive":
        return text
    if text.isdecimal() and len(text) < 10 and int(text) <= MOST_SIMULATIONS:
        return int(text)
    try:
        if (seconds := parse_seconds(text)) < math.inf:
            return seconds or 0
    except BadInput:
        pass
    raise ValueError(
        f'{given!r} is no budget. Give 0 to {MOST_SIMULATIONS:,} simulations, a duration such as "5ms", or "adaptive".'
    )


Budget = Annotated[
    int | float | Literal["adaptive"],
    PlainValidator(_budget),
    PlainSerializer(lambda budget: format_seconds(budget) if isinstance(budget, float) else budget),
]


@dataclass(frozen=True, kw_only=True)
class PlanningProblem(Problem):
    world: WorldSettings
    safe_action: int
    delay_s: float
    """The device's."""


class MctsSettings(NetworkSettings):
    kind: str = "mcts"
    model: Code | None = None
    budget: Budget = "adaptive"
    deadline: PositiveDuration | None = None
    least: int = Field(32, ge=1, le=MOST_SIMULATIONS)
    most: int = Field(256, ge=1, le=MOST_SIMULATIONS)
    exploration: Share = 0.05
    exploration_steps: int = Field(1000, ge=0)
    curiosity: float | None = Field(None, ge=0, le=100)
    batch: int = Field(32, ge=1, le=16_384)
    updates_per_step: float = Field(1, ge=0, le=1000)
    replay_size: int | None = Field(500, ge=1)

    def memory_kind(self) -> "type[Memory]":
        from midstride.learners.deep.mcts import SearchMemory

        return SearchMemory

    def build(self, problem: Problem, rng: Generator) -> Agent:
        from midstride.actors.nets.network import mlp
        from midstride.actors.planning.mcts import MctsPolicy
        from midstride.learners.deep.mcts import MctsRule

        assert isinstance(problem, PlanningProblem)
        actions = _actions(problem.action_space)
        memory = self.memory(problem, actions + 1, actions + 1)
        layout = mlp(problem.state_size, self.hidden, actions + 1, layer_norm=self.layer_norm)
        curiosity = float(not problem.hardware) if self.curiosity is None else self.curiosity
        rule = MctsRule(
            memory, layout, rng,
            period_s=problem.period_s, batch=self.batch, step_size=self.step_size,
            exploration=self.exploration, exploration_steps=self.exploration_steps, curiosity=curiosity,
        )  # fmt: skip
        schedule, (model, caution) = self._schedule(problem, actions), self._model(problem)
        discount = math.exp(-problem.period_s / problem.horizon_s)
        policy, greedy = (
            MctsPolicy(model, layout, schedule, discount, problem.safe_action, it) for it in (False, True)
        )
        if caution:
            policy.notices.append(caution)
        if not self.budget:
            policy.notices.append("With agent.budget = 0 there is no search, and so nothing to learn from.")
        return self.agent(rule, policy, greedy)

    def _model(self, problem: PlanningProblem) -> "tuple[Model, str]":
        """With anything that the user should know about it."""
        from midstride.actors.planning.model import Model
        from midstride.devices.sim.models import bundled

        if self.model:
            if not callable(step := load(self.model)):
                raise BadInput(f"agent.model must name a function, and {self.model} is not one. {_OWN_MODEL}")
            model = Model(step, problem.state_size)
            return model, model.why_slow and f"The model runs in Python, as numba refused it: {model.why_slow}"
        device: Any = problem.world.build()
        close_device(device)
        if known := bundled(device):
            return Model(known[0], problem.state_size, known[1]), ""
        if getattr(problem.world, "reveal", False):
            return Model(device.env.simulate, problem.state_size), _RANDOM * device.env.random
        raise BadInput(f"mcts needs a model of this world, and has none. {_OWN_MODEL}")

    def _schedule(self, problem: PlanningProblem, actions: int) -> "SearchBudget":
        from midstride.actors.planning.mcts import SearchBudget
        from midstride.actors.planning.search import node_bytes

        timed, period_s = isinstance(self.budget, float), problem.period_s
        if timed and self.deadline:
            raise BadInput("A duration in agent.budget is the deadline. Remove agent.deadline.")
        delay = math.floor(problem.delay_s / period_s + 1e-6)
        slot_s = THINKING_SHARE * ((delay + 1) * period_s - problem.delay_s)
        deadline_s = float(self.budget) if timed else self.deadline or slot_s
        if deadline_s > MOST_PERIODS * slot_s:
            raise BadInput(f"A search can take at most {MOST_PERIODS * slot_s:g}s at this period. Give it less time.")
        periods = max(math.ceil(deadline_s / slot_s - 1e-6), 1)
        fit = min(MOST_TREE_BYTES // node_bytes(problem.state_size, actions), 2 * MOST_SIMULATIONS)
        if timed:
            least = most = max(min(int(deadline_s / _FASTEST_SIMULATION_S), fit // 2), 1)
        else:
            least, most = (self.least, self.most) if self.budget == "adaptive" else (int(self.budget),) * 2
        if least > most:
            raise BadInput("agent.least is above agent.most. Swap them.")
        if most >= fit:
            raise BadInput(f"The tree has room for {fit - 1:,} simulations here. Lower agent.budget or agent.most.")
        return SearchBudget(least, most, min(_ROOM * most + 64, fit), deadline_s / periods, periods, delay)


def suited(
    draft: Draft, world: WorldSettings, perception: PerceptionSettings
) -> tuple[WorldSettings, PerceptionSettings]:
    """The world and perception, with the defaults that an `mcts` agent needs. For any other, they are as they were."""
    agent = draft.tables.get("agent", {})
    if str(agent.get("kind")).strip().lower() != "mcts":
        return world, perception
    # The search itself plays out the actions in flight.
    perception = perception.model_copy(update={"actions": perception.actions or 0, "age": bool(perception.age)})
    if agent.get("model"):
        return world, perception
    if perception.function or perception.history > 1 or perception.actions or perception.applied or perception.age:
        raise BadInput(f"[perception] changes the state, so mcts needs a model of that state. {_OWN_MODEL}")
    if isinstance(world, GymSettings):
        from midstride.devices.sim.models import bundled

        device = world.build()
        close_device(device)
        _actions(device.action_space)
        world = world.model_copy(update={"reveal": not bundled(device)})
    return world, perception


def posed(problem: Problem, world: WorldSettings, device: Device, safe_action: Any) -> PlanningProblem:
    known = {it.name: getattr(problem, it.name) for it in fields(problem)}
    return PlanningProblem(**known, world=world, safe_action=safe_action, delay_s=getattr(device, "delay_s", 0.0))


def _actions(space: Any) -> int:
    if not isinstance(space, Discrete):
        raise BadInput(f'mcts needs discrete actions, and this world has {space}. Use agent.kind = "sac".')
    return int(space.n)
