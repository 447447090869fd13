"""What every actor does with its policies' choices: check them, tell the learner, and keep them replayable."""

from math import isfinite
from operator import index
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from midstride.actors.policy import Policy, Problem
from midstride.runtime.arrays import Weights
from midstride.runtime.durations import SECOND
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import PERSON, Choice, Transition
from midstride.runtime.messages import INCARNATION_BITS, TERMINATED, Fields, State, build
from midstride.runtime.node import Context

_FLOAT32 = np.dtype(np.float32)


class ChoiceChecker:
    """Puts what a policy returns into its one form, in an array of its own, or says what is wrong with it."""

    def __init__(self, problem: Problem) -> None:
        self._space = space = problem.action_space
        self._shape = space.shape
        self._options = range(space.n) if isinstance(space, Discrete) else None

    def __call__(self, choice: Choice) -> Choice:
        if not isinstance(choice, Choice):
            raise BadInput(f"The policy returned a {type(choice).__name__}. Return midstride.Choice(action).")
        action, log_probability, hold, _, extras = choice
        try:
            if self._options is None:
                action = np.array(action, _FLOAT32)
                if action.shape != self._shape:
                    action = action.reshape(self._shape)
            else:
                action = index(action)
                if action not in self._options:
                    raise ValueError
        except (TypeError, ValueError):
            raise BadInput(f"The policy chose {action!r}, which is not an action of {self._space}.") from None
        return build(Choice, (action, float(log_probability), int(hold), 0, extras))


class TransitionSender:
    """Makes and numbers an actor's transitions."""

    def __init__(self, context: Context) -> None:
        self.follows = False
        """Set it to False at an episode's start, and wherever a step is left out."""
        self._context = context
        self._number = context.incarnation << INCARNATION_BITS

    def send(
        self, last: State[Any], choice: Choice, state: State[Any], next_choice: Choice | None, version: int
    ) -> bool:
        """Send the step between two states of an episode, and say whether it was sent. None is sent across a gap.

        The step is credited to `choice`, made at `last`, unless a person acted. `version` is that of the weights.
        """
        reward = state.reward_total - last.reward_total
        if state.gaps != last.gaps or not isfinite(reward):
            self.follows = False
            self._context.counts["transitions_cut"] += 1
            return False
        if state.acted_by == PERSON and state.applied is not None:
            choice = Choice(state.applied, extras=choice.extras)
        self._number += 1
        elapsed_s = (state.tick_ns - last.tick_ns) / SECOND
        step = (last.value, choice, reward, elapsed_s, state.value, next_choice, state.ending == TERMINATED)
        about = (self.follows, version, self._number, state.applied, state.acted_by)
        self._context.send(build(Transition, step + about))
        self.follows = True
        return True

    def save(self) -> Fields:
        return {"follows": self.follows, "number": self._number}

    def restore(self, saved: Fields) -> None:
        self.follows = saved["follows"]
        self._number = saved["number"]


class PolicyPair:
    """The exploring policy and the greedy one, which may be the same object. One is `active` in each episode."""

    def __init__(self, context: Context, exploring: Policy, greedy: Policy) -> None:
        self.active = exploring
        self.unsaved = False
        """A keyframe in this episode lacks the policy's state. Pass each choice through `context.unsaved.result`."""
        self._context = context
        self._policies = [exploring] if greedy is exploring else [exploring, greedy]

    def begin_episode(self, greedy: bool) -> None:
        if self.unsaved:
            self.unsaved = False
            self._context.unsaved.was_reset(self._context.rng)
        self.active = self._policies[-1 if greedy else 0]
        self.active.begin_episode()

    def on_weights(self, weights: Weights) -> None:
        for policy in self._policies:
            policy.on_weights(weights)

    def save(self) -> Fields:
        states = [policy.save() for policy in self._policies]
        self.unsaved = any(state is None for state in states)
        return {"states": states, "greedy": self.active is not self._policies[0]}

    def restore(self, saved: Fields) -> None:
        self.active = self._policies[-1 if saved["greedy"] else 0]
        for policy, state in zip(self._policies, saved["states"], strict=True):
            if state is None:
                self.unsaved = True
                policy.begin_episode()
            else:
                policy.restore(state)
