"""The `[agent]` tables of SAC and DQN. Their compiled code is imported only when an agent is built."""

import math
import os
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator
from pydantic import BeforeValidator, Field

from midstride.actors.policy import Policy, Problem
from midstride.config.settings import AgentSettings, Duration, Share
from midstride.devices.device import Device
from midstride.learners.learner import Agent
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.learners.deep.dqn import Dqn
    from midstride.learners.deep.off_policy import Memory, Rule
    from midstride.learners.deep.sac import Sac

HARDWARE_NOISE_S, HARDWARE_NOISE_PERIODS = 0.2, 4
"""On hardware, `noise_time` defaults to the longer of these."""
MOST_PARAMETERS = 4_000_000
MOST_ACTIVATIONS = 50_000_000

Widths = Annotated[
    tuple[Annotated[int, Field(ge=1, le=4096)], ...],
    BeforeValidator(lambda widths: (widths,) if isinstance(widths, int) else widths),
    Field(max_length=16),
]
Steps = Annotated[int, Field(ge=1, le=1000)]


class NetworkSettings(AgentSettings):
    """The keys of every agent that trains a network from replay."""

    hidden: Widths = (64, 64)
    layer_norm: bool = True
    batch: int = Field(100, ge=1, le=16_384)
    step_size: Share = 1e-3
    updates_per_step: float = Field(20, ge=0, le=1000)
    warmup: int = Field(100, ge=0, le=10**9)
    replay_size: int | None = Field(None, ge=1)

    def skip_inputs(self, problem: Problem) -> int:
        """How many more inputs each later layer of the policy's network has."""
        return 0

    def memory_kind(self) -> "type[Memory]":
        from midstride.learners.deep.off_policy import Memory

        return Memory

    def memory(self, problem: Problem, action_size: int, outputs: int, extras: int = 0) -> "Memory":
        """Make the replay memory, after refusing sizes that cannot work. `outputs` is the widest head's."""
        if problem.features is not None:
            raise BadInput(f"{self.kind} needs a vector state, not tiles or a table. Remove them from [perception].")
        widths = [problem.state_size + action_size, *self.hidden, outputs]
        parameters = sum(before * after for before, after in pairwise(widths))
        parameters += self.skip_inputs(problem) * sum(widths[2:])
        if parameters > MOST_PARAMETERS:
            raise BadInput(
                f"A network of widths {widths} has {parameters:,} weights, and the limit is {MOST_PARAMETERS:,}. "
                "Lower agent.hidden, or reduce the observation in [perception]."
            )
        if self.batch * sum(widths) > MOST_ACTIVATIONS:
            raise BadInput(f"For these widths, agent.batch can be at most {MOST_ACTIVATIONS // sum(widths):,}.")
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        fits = memory_bytes // (4 * (2 * problem.state_size + action_size + extras + 4))
        if (self.replay_size or 0) > fits:
            raise BadInput(f"agent.replay_size is more than this machine's memory, which holds {fits:,} steps.")
        hopeful = isinstance(problem.action_space, Discrete)  # SAC's entropy term keeps it exploring
        return self.memory_kind()(problem, action_size, self.replay_size, extras, hopeful)

    def agent(self, rule: "Rule", policy: Policy, greedy: Policy) -> Agent:
        from midstride.learners.deep.off_policy import ReplayLearner

        return Agent(policy, ReplayLearner(rule, self.updates_per_step, self.warmup), greedy)


class DeepSettings(NetworkSettings):
    """The keys that SAC and DQN share."""

    target_rate: float = Field(0.02, gt=0, le=1)
    n_step: Steps = 1
    noise_time: Duration | None = None

    def unless_given(self, key: str, default: float) -> Self:
        return self if key in self.model_fields_set else self.model_copy(update={key: default})

    def noise_periods(self, problem: Problem) -> float:
        """For how many periods exploration keeps its direction."""
        if self.noise_time is None:
            return max(HARDWARE_NOISE_S / problem.period_s, HARDWARE_NOISE_PERIODS) if problem.hardware else 0.0
        if math.isinf(self.noise_time):
            raise BadInput('agent.noise_time must be finite. Try "200ms".')
        return self.noise_time / problem.period_s


class SacSettings(DeepSettings):
    kind: str = "sac"
    actor_every: Steps = 2
    temperature: float = Field(0.1, ge=1e-8, le=1e4)
    entropy: float = Field(-1.0, ge=-4, lt=math.log(2))

    def resolved(self, period_s: float, device: Device) -> Self:
        # The more parts an action has, the more of the critics' errors a narrow policy finds. But noise wears motors.
        parts = 1 if device.hardware else math.prod(device.action_space.shape or ())
        return super().resolved(period_s, device).unless_given("entropy", self.entropy * 2 / max(parts, 2))

    def build(self, problem: Problem, rng: Generator) -> Agent:
        return self.agent(*self.parts(problem, rng))

    def parts(self, problem: Problem, rng: Generator, extras: int = 0) -> "tuple[Sac, Policy, Policy]":
        """The update rule, the exploring policy and the greedy one. Replay has room for `extras` more floats."""
        space = problem.action_space
        if not isinstance(space, Box):
            raise BadInput(f'sac needs continuous actions, and this world has {space}. Use agent.kind = "dqn".')
        if not (np.isfinite(space.low).all() and np.isfinite(space.high).all()):
            raise BadInput(f"sac needs bounded actions, and this world has {space}. Give its Box finite limits.")

        from midstride.actors.nets.network import mlp
        from midstride.actors.sac import SacPolicy
        from midstride.learners.deep.sac import Sac

        actions, periods = len(space.low), self.noise_periods(problem)
        memory = self.memory(problem, actions, 2 * actions, extras)
        actor = mlp(problem.state_size, self.hidden, 2 * actions, skip=self.skip_inputs(problem))
        critic = mlp(problem.state_size + actions, self.hidden, 1, layer_norm=self.layer_norm)
        rule = Sac(
            memory, space, actor, critic, rng,
            batch=self.batch, n_step=self.n_step, step_size=self.step_size, target_rate=self.target_rate,
            actor_every=self.actor_every, temperature=self.temperature, entropy=self.entropy,
        )  # fmt: skip
        exploring = SacPolicy(actor, space, noise_memory=math.exp(-1 / periods) if periods else 0.0)
        return rule, exploring, SacPolicy(actor, space, greedy=True)


class DqnSettings(DeepSettings):
    kind: str = "dqn"
    n_step: Steps = 3
    updates_per_step: float = Field(4, ge=0, le=1000)
    epsilon: Share = 0.05
    epsilon_steps: int = Field(1000, ge=0)

    def resolved(self, period_s: float, device: Device) -> Self:
        # A window charges an action with the mistakes that followed it. Between discrete states each is a whole move,
        # and they drown the differences between actions.
        n_step = 1 if isinstance(device.observation_space, Discrete) else self.n_step
        return super().resolved(period_s, device).unless_given("n_step", n_step)

    def build(self, problem: Problem, rng: Generator) -> Agent:
        return self.agent(*self.parts(problem, rng))

    def parts(self, problem: Problem, rng: Generator, extras: int = 0) -> "tuple[Dqn, Policy, Policy]":
        """The update rule, the exploring policy and the greedy one. Replay has room for `extras` more floats."""
        space = problem.action_space
        if not isinstance(space, Discrete):
            raise BadInput(f'dqn needs discrete actions, and this world has {space}. Use agent.kind = "sac".')

        from midstride.actors.dqn import DqnPolicy
        from midstride.actors.nets.network import mlp
        from midstride.learners.deep.dqn import Dqn

        memory = self.memory(problem, 1, int(space.n), extras)
        skip = self.skip_inputs(problem)
        layout = mlp(problem.state_size, self.hidden, int(space.n), layer_norm=self.layer_norm, skip=skip)
        rule = Dqn(
            memory, layout, rng,
            batch=self.batch, n_step=self.n_step, step_size=self.step_size, target_rate=self.target_rate,
            epsilon=self.epsilon, epsilon_steps=self.epsilon_steps,
        )  # fmt: skip
        return rule, DqnPolicy(layout, self.noise_periods(problem)), DqnPolicy(layout, greedy=True)
