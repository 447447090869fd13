"""The node that acts: it answers each state with a command first, and only then tells the learner."""

from collections import deque
from typing import Any

from midstride.actors.choices import ChoiceChecker, PolicyPair, TransitionSender
from midstride.actors.policy import Policy, Problem
from midstride.actors.weights import WeightsSubscriber
from midstride.runtime.arrays import Weights, finite
from midstride.runtime.durations import Nanos, nanos
from midstride.runtime.experience import AGENT, Choice
from midstride.runtime.messages import (
    Command,
    Fields,
    Publication,
    State,
    build,
    from_fields,
    from_optional_fields,
    to_fields,
)
from midstride.runtime.node import Context, Handler


class ActorNode:
    """Runs the policy. With `fixed` weights it only evaluates: it hears from no learner, and sends no transitions."""

    inputs = ("states", "weights")
    outputs = ("commands", "transitions", "wanted")
    state_version = 1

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
        """`cost_ns` is the virtual time of a decision. With `learn_first`, a command waits for the learner's update."""
        self._context = context
        self._policies = PolicyPair(context, policy, greedy)
        self._subscriber = WeightsSubscriber(context, fixed, self._policies.on_weights)
        self._transitions = TransitionSender(context)
        self._check = ChoiceChecker(problem).__call__  # a bound method is called faster than an object
        self._period_ns = nanos(problem.period_s)
        self._cost_ns = cost_ns
        self._learn_first = learn_first
        self._learns = fixed is None
        self._states_are_indices = problem.features is not None
        self._episode = -1
        self._state: State[Any] | None = None
        self._choice: Choice | None = None
        self._last_state: State[Any] | None = None
        self._last_choice: Choice | None = None
        self._decided_ns = 0
        self._waiting_commands: deque[Command] = deque()
        self.handlers: dict[type, Handler] = {State: self._on_state, Publication: self._subscriber.on_publication}
        self.callbacks: dict[str, Handler] = self._subscriber.callbacks | {
            "tell_learner": self._tell_learner,
            "let_learner_work": self._let_learner_work,
            "send_waiting_command": self._send_waiting_command,
        }

    def gauges(self) -> Fields:
        return self._subscriber.gauges()

    def close(self) -> None:
        pass

    def save(self, limit_bytes: int) -> Fields:
        """The last state and choice are left out: the learner is told of them before any other call."""
        return {
            "weights": self._subscriber.save(),
            "policies": self._policies.save(),
            "transitions": self._transitions.save(),
            "episode": self._episode,
            "state": to_fields(self._state),
            "choice": to_fields(self._choice),
            "decided_ns": self._decided_ns,
            "waiting_commands": [to_fields(command) for command in self._waiting_commands],
        }

    def restore(self, saved: Fields) -> None:
        self._subscriber.restore(saved["weights"])
        self._policies.restore(saved["policies"])
        self._transitions.restore(saved["transitions"])
        self._episode = saved["episode"]
        self._state = from_optional_fields(State, saved["state"])
        self._choice = from_optional_fields(Choice, saved["choice"])
        self._decided_ns = saved["decided_ns"]
        self._waiting_commands = deque(from_fields(Command, fields) for fields in saved["waiting_commands"])

    def _on_state(self, state: State[Any]) -> None:
        episode, tick_ns, read_ns, _, ending, _, greedy, value, _, _ = state
        context, weights, policies = self._context, self._subscriber.weights, self._policies
        if weights is None:
            return
        if episode != self._episode:
            self._begin_episode(episode, greedy)
        self._last_state = self._state
        self._last_choice = choice = self._choice
        self._state = state
        if ending:
            self._choice = None
            command = Command(episode + 1, tick_ns, read_ns, None, False)
        else:
            held = self._periods_held(state) if choice and choice.hold > 1 else 0
            if choice and 0 < held < choice.hold:
                choice = choice._replace(held=held)
            elif self._states_are_indices or finite(value):
                context.spend(self._cost_ns)
                choice = self._check(policies.active.choose(weights, value, context.rng))
                if policies.unsaved:
                    choice = context.unsaved.result(choice)
                self._decided_ns = tick_ns
            else:
                context.counts["states_not_finite"] += 1
                self._choice = None
                self._transitions.follows = False
                return
            self._choice = choice
            command = build(Command, (episode, tick_ns, read_ns, choice.action, not choice.held, AGENT))
        if self._learn_first:
            self._waiting_commands.append(command)
            context.idle(self._let_learner_work)
        else:
            context.send(command)
        if self._learns and not greedy:
            context.soon(self._tell_learner)

    def _begin_episode(self, episode: int, greedy: bool) -> None:
        self._episode = episode
        self._state = self._choice = None
        self._transitions.follows = False
        self._policies.begin_episode(greedy)

    def _periods_held(self, state: State[Any]) -> int:
        """Whole periods since the decision, or 0 if a gap has ended its hold."""
        if self._last_state is None or state.gaps != self._last_state.gaps:
            return 0
        return max((state.tick_ns - self._decided_ns + self._period_ns // 2) // self._period_ns, 1)

    def _let_learner_work(self, _: object) -> None:
        """By now the learner's first piece of work is in the idle queue, so the command goes behind it."""
        self._context.idle(self._send_waiting_command)

    def _send_waiting_command(self, _: object) -> None:
        self._context.send(self._waiting_commands.popleft())

    def _tell_learner(self, _: object) -> None:
        last, choice, state = self._last_state, self._last_choice, self._state
        if last is None or choice is None or state is None:
            return
        sent = self._transitions.send(last, choice, state, self._choice, self._subscriber.version)
        if not sent and not finite(choice.action):
            self._subscriber.accept_any()
