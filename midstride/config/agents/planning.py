"""The `[agent]` table of `mcts`, its builder, and the choice of its model."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from gymnasium.spaces import Discrete
from numpy.random import Generator
from pydantic import Field, PlainSerializer, PlainValidator

from midstride.actors.policy import Policy, Problem
from midstride.config.agents import shared_deep as deep
from midstride.config.settings import (
    AgentSettings,
    Code,
    PastInState,
    PositiveDuration,
    Share,
    WorldSettings,
)
from midstride.config.usercode import load
from midstride.config.worlds.gym import GymSettings
from midstride.devices.device import AnySpace
from midstride.learners.builder import AgentBuilder
from midstride.learners.learner import Learner
from midstride.runtime.arrays import Weights
from midstride.runtime.durations import format_seconds, parse_seconds
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.actors.planning.mcts import SearchBudget
    from midstride.actors.planning.model import Model

THINKING_SHARE = 0.75
"""Of the time that a command has to be on time. The rest is for the links, and for the machine's jitter."""
MOST_SIMULATIONS = 2**18
MOST_TREE_BYTES = 2**27
MOST_PERIODS = 1000
_FASTEST_SIMULATION_S = 1e-7
_TREE_BUDGETS = 8  # the tree holds this many decisions' simulations, so that a kept subtree fits
_RANDOM = "This world's steps are random, and the search takes one draw of each as certain. dqn may do better."
_OWN_MODEL = (
    'Write `step(state, action) -> (next_state, reward, terminated)`, and set agent.model = "my_model.py:step".'
)


def _budget(given: object) -> int | float | str:
    """Simulations as an int, seconds as a float."""
    text = str(given).strip().lower()
    if text == "adaptive":
        return text
    if text.isdecimal() and len(text) < 10 and int(text) <= MOST_SIMULATIONS:
        return int(text)
    try:
        seconds = parse_seconds(text)
    except BadInput:
        seconds = math.inf
    if seconds < math.inf:
        return seconds or 0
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
    """The model comes from here, unless the user gives one."""


class MctsSettings(AgentSettings):
    kind: str = "mcts"
    hidden: deep.Widths = (64, 64)
    layer_norm: bool = True
    batch: deep.BatchSize = 32
    step_size: Share = 1e-3
    updates_per_step: deep.UpdatesPerStep = 1
    warmup: deep.Warmup = 100
    replay_size: deep.ReplaySize | None = 500
    model: Code | None = None
    budget: Budget = "adaptive"
    deadline: PositiveDuration | None = None
    least: int = Field(32, ge=1, le=MOST_SIMULATIONS)
    most: int = Field(256, ge=1, le=MOST_SIMULATIONS)
    exploration: Share = 0.05
    exploration_steps: deep.DecaySteps = 1000
    curiosity: deep.Curiosity | None = None

    def adapt_world(self, world: WorldSettings, past: PastInState) -> WorldSettings:
        """Without another model, a Gymnasium world must reveal its whole state, so that copies of it can be stepped."""
        if self.model:
            return world
        if past.changes_reading or past.actions or past.applied or past.age:
            raise BadInput(f"[perception] changes the state, so mcts needs a model of that state. {_OWN_MODEL}")
        if not isinstance(world, GymSettings):
            return world
        if world.hardware:
            raise BadInput(f"mcts cannot plan by stepping copies of hardware, so it needs a model. {_OWN_MODEL}")
        from midstride.devices.sim.models import bundled

        with closing(world.build()) as device:
            _count_actions(device.action_space)
            return world.model_copy(update={"reveal": not bundled(device)})

    def adapt_past(self, past: PastInState) -> PastInState:
        # The search itself plays out the actions in flight.
        return past._replace(actions=past.actions or 0, age=bool(past.age))

    def adapt_problem(self, problem: Problem, world: WorldSettings) -> PlanningProblem:
        return PlanningProblem(**vars(problem), world=world)

    def builder(self, problem: Problem, rng: Generator) -> AgentBuilder:
        return MctsBuilder(self, problem, rng)


class MctsBuilder(AgentBuilder):
    states = "vector"

    def __init__(self, keys: MctsSettings, problem: Problem, rng: Generator) -> None:
        from midstride.actors.nets.network import mlp

        self._keys = keys
        self._problem = problem
        self._rng = rng
        actions = _count_actions(problem.action_space)
        self._outputs = actions + 1
        deep.check_network(keys, problem, self._outputs, self._outputs)
        self._layout = mlp(problem.state_size, keys.hidden, self._outputs, layer_norm=keys.layer_norm)
        self._budget = _search_budget(keys, problem, actions)

    def make_policy(self, greedy: bool) -> Policy:
        from midstride.actors.planning.mcts import MctsPolicy

        problem = self._problem
        model, caution = self._model
        discount = math.exp(-problem.period_s / problem.horizon_s)
        policy = MctsPolicy(model, self._layout, self._budget, discount, int(problem.safe_action), greedy)
        if not greedy and caution:
            policy.notices.append(caution)
        if not greedy and not self._keys.budget:
            policy.notices.append("With agent.budget = 0 there is no search, and so nothing to learn from.")
        return policy

    def make_learner(self) -> Learner:
        from midstride.learners.deep.mcts import MctsRule, SearchMemory

        keys, problem = self._keys, self._problem
        rule = MctsRule(
            deep.new_memory(SearchMemory, keys, problem, self._outputs),
            self._layout,
            self._rng,
            period_s=problem.period_s,
            batch=keys.batch,
            step_size=keys.step_size,
            exploration=keys.exploration,
            exploration_steps=keys.exploration_steps,
            curiosity=deep.curiosity(keys.curiosity, problem),
        )
        return deep.replay_learner(rule, keys, problem)

    def example_weights(self) -> Weights:
        from midstride.actors.planning.search import SCALES

        return deep.blank_weights(self._problem, network=self._layout) | {"scales": np.ones(SCALES)}

    @cached_property
    def _model(self) -> "tuple[Model, str]":
        """The model that both policies share, and anything that the user should know about it."""
        from midstride.actors.planning.model import Model

        problem = self._problem
        if self._keys.model:
            step = load(self._keys.model)
            if not callable(step):
                raise BadInput(f"agent.model must name a function, and {self._keys.model} is not one. {_OWN_MODEL}")
            model = Model(step, problem.state_size)
            return model, "" if model.compiled else f"The model runs in Python, as numba refused it: {model.why_slow}"
        found = _model_of_world(problem) if isinstance(problem, PlanningProblem) else None
        if found is None:
            raise BadInput(f"mcts needs a model of this world, and has none. {_OWN_MODEL}")
        return found


def _model_of_world(problem: PlanningProblem) -> "tuple[Model, str] | None":
    """A model that comes with midstride, or else a Gymnasium world's own steps. Each with any caution."""
    from midstride.actors.planning.model import Model
    from midstride.devices.sim.gym import GymDevice
    from midstride.devices.sim.gym_state import ExposedState
    from midstride.devices.sim.models import bundled

    with closing(problem.world.build()) as device:
        known = bundled(device)
        env = device.env if isinstance(device, GymDevice) else None
    if known:
        step, parameters = known
        return Model(step, problem.state_size, parameters), ""
    if isinstance(env, ExposedState):
        return Model(env.simulate, problem.state_size), _RANDOM if env.random else ""
    return None


def _search_budget(keys: MctsSettings, problem: Problem, actions: int) -> "SearchBudget":
    """Fit the budget to the period, the device's delay and the tree's size. Raises BadInput."""
    from midstride.actors.planning.mcts import SearchBudget
    from midstride.actors.planning.tree import vertex_bytes

    timed = isinstance(keys.budget, float)
    if timed and keys.deadline:
        raise BadInput("A duration in agent.budget is the deadline. Remove agent.deadline.")
    delay = math.floor(problem.delay_s / problem.period_s + 1e-6)
    slot_s = THINKING_SHARE * ((delay + 1) * problem.period_s - problem.delay_s)  # to search for, in each period
    deadline_s = float(keys.budget) if timed else keys.deadline or slot_s
    if deadline_s > MOST_PERIODS * slot_s:
        raise BadInput(f"A search can take at most {MOST_PERIODS * slot_s:g}s at this period. Give it less time.")
    periods = max(math.ceil(deadline_s / slot_s - 1e-6), 1)
    room = min(MOST_TREE_BYTES // vertex_bytes(problem.state_size, actions), 2 * MOST_SIMULATIONS)
    if timed:
        least = most = max(min(int(deadline_s / _FASTEST_SIMULATION_S), room // 2), 1)
    elif keys.budget == "adaptive":
        least, most = keys.least, keys.most
    else:
        least = most = int(keys.budget)
    if least > most:
        raise BadInput("agent.least is above agent.most. Swap them.")
    if most >= room:
        raise BadInput(f"The tree has room for {room - 1:,} simulations here. Lower agent.budget or agent.most.")
    return SearchBudget(least, most, min(_TREE_BUDGETS * most + 64, room), deadline_s / periods, periods, delay)


def _count_actions(space: AnySpace) -> int:
    if not isinstance(space, Discrete):
        raise BadInput(f'mcts needs discrete actions, and this world has {space}. Use agent.kind = "sac".')
    return int(space.n)
