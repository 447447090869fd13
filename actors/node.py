"""The node that acts: it answers each state with a command first, and only then tells the learner."""

from math import isfinite
from operator import index
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from midstride.actors.policy import Policy, Problem
from midstride.actors.weights import WeightsSubscriber
from midstride.runtime.arrays import Weights, finite
from midstride.runtime.durations import SECOND, Nanos, nanos
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Choice, Transition
from midstride.runtime.messages import TERMINATED, Command, Notice, Publication, State, WeightsWanted, build
from midstride.runtime.node import Context, Handler


class TransitionSender:
    def __init__(self, context: Context) -> None:
        self.follows = False
        """Set it to False at an episode's start, and wherever a step is left out."""
        self._context, self._number = context, context.incarnation << 40

    def report(self, last: State, choice: Choice, state: State, next_choice: Choice | None, version: int) -> bool:
        """Send the step between two states of an episode, unless the device was not following the agent all along."""
        reward = state.reward_total - last.reward_total
        if state.gaps != last.gaps or not isfinite(reward):
            self.follows = False
            self._context.counts["transitions_cut"] += 1
            return False
        self._number += 1
        elapsed_s, terminated = (state.tick_ns - last.tick_ns) / SECOND, state.ending == TERMINATED
        step = (last.value, choice, reward, elapsed_s, state.value, next_choice, terminated, self.follows)
        self._context.send(build(Transition, (*step, version, self._number)))
        self.follows = True
        return True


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
            elif (action := index(action)) not in self._options:
                raise ValueError
        except (TypeError, ValueError):
            raise BadInput(f"The policy chose {action!r}, which is not an action of {self._space}.") from None
        checked: Choice = build(Choice, (action, float(log_probability), int(hold), 0, extras))
        return checked


class ActorNode:
    """With `fixed` weights it only evaluates: it hears from no learner, and sends no transitions."""

    inputs, outputs = (State, Publication), (Command, Transition, WeightsWanted, Notice)

    def __init__(
        self,
        context: Context,
        problem: Problem,
        policy: Policy,
        greedy: Policy,
        cost_ns: Nanos,
        learn_first: bool = False,
        fixed: Weights | None = None,
    ) -> None:
        self._subscription, self._reporter = WeightsSubscriber(context, fixed), TransitionSender(context)
        self.handlers: dict[type, Handler] = {State: self._on_state, Publication: self._subscription.on_publication}
        self._context, self._exploring, self._greedy = context, policy, greedy
        self._check, self._period_ns = ChoiceChecker(problem), nanos(problem.period_s)
        self._cost_ns, self._learn_first, self._learns = cost_ns, learn_first, fixed is None
        self._policy, self._vectors = policy, problem.features is None
        self._episode = -1
        self._state: State | None = None
        self._choice: Choice | None = None
        self._before: tuple[State | None, Choice | None] = (None, None)
        self._decided_ns = 0

    def gauges(self) -> dict[str, Any]:
        return self._subscription.gauges()

    def close(self) -> None:
        pass

    def _on_state(self, state: State) -> None:
        episode, tick_ns, read_ns, _, ending, gaps, greedy, value = state
        context, last, choice = self._context, self._state, self._choice
        if (weights := self._subscription.weights) is None:
            return
        if episode != self._episode:
            self._episode, last, choice, self._reporter.follows = episode, None, None, False
            self._policy = self._greedy if greedy else self._exploring
            self._policy.begin_episode()
        self._before, self._state = (last, choice), state
        if ending:
            self._choice = None
            command = Command(episode + 1, tick_ns, read_ns, None, False)
        else:
            if (
                choice
                and choice.hold > 1
                and last
                and gaps == last.gaps
                and (held := self._held(tick_ns)) < choice.hold
            ):
                choice = choice._replace(held=held)
            elif not self._vectors or finite(value):
                context.spend(self._cost_ns)
                choice = self._check(self._policy.choose(weights, value, context.rng))
                self._decided_ns = tick_ns
            else:
                context.counts["states_not_finite"] += 1
                self._choice, self._reporter.follows = None, False
                return
            self._choice = choice
            command = build(Command, (episode, tick_ns, read_ns, choice.action, not choice.held))
        if self._learn_first:
            self._send_after_learning(command)
        else:
            context.send(command)
        if self._learns and not greedy:
            context.soon(self._tell_learner)

    def _send_after_learning(self, command: Command) -> None:
        """The learner's first piece of work joins the idle queue between these two calls."""
        context = self._context
        context.idle(lambda _: context.idle(lambda _: context.send(command)))

    def _held(self, tick_ns: Nanos) -> int:
        """Whole periods since the decision."""
        return max((tick_ns - self._decided_ns + self._period_ns // 2) // self._period_ns, 1)

    def _tell_learner(self, _: object) -> None:
        (last, choice), state, subscription = self._before, self._state, self._subscription
        if last is None or choice is None or state is None:
            return
        sent = self._reporter.report(last, choice, state, self._choice, subscription.version)
        if not sent and not finite(choice.action):
            subscription.renounce()
