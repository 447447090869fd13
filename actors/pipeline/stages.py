"""The nodes of a pipelined network: a stage for each layer, and the actor that turns the last output into commands."""

from typing import Any

import numpy as np

from midstride.actors.node import TransitionSender
from midstride.actors.pipeline.layers import NOTHING, Drawing, Layer
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.weights import WeightsSubscriber
from midstride.runtime.arrays import Array, Weights, finite
from midstride.runtime.durations import Nanos, nanos
from midstride.runtime.experience import Choice
from midstride.runtime.messages import ACTIVATIONS, SHARES, Activation, Command, State
from midstride.runtime.node import Context, Handler

_DRAW_NS = 3_000


class Stage:
    """The first stage sets the pace. Each later one starts when its predecessor's output arrives.

    With a layer time, the pace is kept in world time, and an output is held back by a timer. Were a stage simply
    busy for that long, then with a layer time of one period each late message would delay all later ones for good.
    """

    def __init__(self, context: Context, pipeline: Pipeline, number: int, expiry_ns: Nanos, fixed: Weights | None):
        self._context, self._pipeline, self._expiry_ns = context, pipeline, expiry_ns
        self._layer, self._output = Layer(pipeline, number), ACTIVATIONS[number]
        self._layer(*self._layer.made_up())  # a new process has yet to load the kernel
        self._cost_ns = nanos(self._layer.compute_s)
        self._share = WeightsSubscriber(context, fixed and pipeline.share(fixed, number))
        self._state: State | None = None
        self._used: State | None = None
        self._waiting: Activation | None = None
        self._answered = True
        self.handlers: dict[type, Handler] = {
            State: self._lead if number == 1 else self._on_state,
            SHARES[number]: self._share.on_publication,
            Command: self._on_command,
        }
        if number > 1:
            self.handlers[ACTIVATIONS[number - 1]] = self._join if pipeline.reads_state(number) else self._follow

    def gauges(self) -> dict[str, Any]:
        return self._share.gauges()

    def close(self) -> None:
        pass

    def _lead(self, state: State) -> None:
        pipeline, used = self._pipeline, self._used
        if state.ending:
            return
        if used and used.episode == state.episode:
            if state.tick_ns < pipeline.first_tick_ns(used.tick_ns, pipeline.stride * pipeline.period_ns):
                return
            if not self._answered and state.tick_ns - used.tick_ns < self._expiry_ns:
                self._state = state
                return
        self._state, self._used, self._answered = None, state, not pipeline.awaits_commands
        self._compute(state, NOTHING, state.value, state.value)

    def _on_command(self, command: Command) -> None:
        if self._used and (command.episode, command.tick_ns) == (self._used.episode, self._used.tick_ns):
            self._answered = True
            if self._state:
                self._lead(self._state)

    def _follow(self, before: Activation) -> None:
        self._compute(before, before.value, NOTHING, before.seen)

    def _on_state(self, state: State) -> None:
        self._state = state
        if self._waiting:
            self._join(self._waiting)

    def _join(self, before: Activation) -> None:
        """Read the newest state too. One that is due with the activation is waited for, whichever link is quicker."""
        state, due_ns = self._state, self._pipeline.first_tick_ns(before.tick_ns, self._pipeline.layer_ns)
        self._waiting = None
        if state is None or (state.episode, state.tick_ns) < (before.episode, due_ns):
            self._waiting = before
        elif state.episode == before.episode and not state.ending and state is not self._used:
            self._used = state
            self._compute(state, before.value, state.value, np.concatenate((before.seen, state.value)))

    def _compute(self, newest: State | Activation, before: Array, state: Array, seen: Array) -> None:
        context, share, layer_ns = self._context, self._share.weights, self._pipeline.layer_ns
        if share is None:
            return
        due_ns = context.now() + layer_ns
        output = self._output(newest.episode, newest.tick_ns, newest.read_ns, seen, self._layer(share, before, state))
        if not finite(output.value) and finite(before) and finite(state):
            self._share.renounce()
        if layer_ns:
            context.at(due_ns, lambda _: context.send(output))
        else:
            context.spend(self._cost_ns)
            context.send(output)


class PipelineActor:
    """A transition runs from one decision to the next, and starts at the state in which its action took effect.

    So the critics are ordinary and undelayed. A choice's `extras` are the older states that it was computed from.
    """

    def __init__(self, context: Context, pipeline: Pipeline, policy: Drawing, greedy: Drawing, fixed: Weights | None):
        self._context, self._pipeline, self._exploring, self._greedy = context, pipeline, policy, greedy
        self._policy, self._learns = policy, fixed is None
        self._share = WeightsSubscriber(context, fixed and pipeline.share(fixed, 0))
        self._state: State | None = None
        self._early: tuple[Nanos, Choice] | None = None
        """A choice that has overtaken the state in which it takes effect, after that state's earliest tick."""
        self._open: tuple[State, Choice] | None = None
        self._reporter = TransitionSender(context)
        self.handlers: dict[type, Handler] = {
            State: self._on_state,
            ACTIVATIONS[pipeline.depth]: self._on_head,
            SHARES[0]: self._share.on_publication,
        }

    def gauges(self) -> dict[str, Any]:
        return self._share.gauges()

    def close(self) -> None:
        pass

    def _on_state(self, state: State) -> None:
        if self._state is None or state.episode != self._state.episode:
            self._early, self._open, self._reporter.follows = None, None, False
            self._policy = self._greedy if state.greedy else self._exploring
            self._policy.begin_episode()
        self._state = state
        if state.ending:
            self._context.send(Command(state.episode + 1, state.tick_ns, state.read_ns, None, False))
            self._credit(state, None)
        elif self._early and state.tick_ns >= self._early[0]:
            self._credit(state, self._early[1])

    def _on_head(self, head: Activation) -> None:
        context, state, share = self._context, self._state, self._share.weights
        if state is None or share is None or state.ending or head.episode != state.episode:
            return
        if not finite(head.value):
            context.counts["activations_not_finite"] += 1
            return
        context.spend(_DRAW_NS)
        action, log_probability, *_ = self._policy.draw(share, head.value, context.rng)
        context.send(Command(head.episode, head.tick_ns, head.read_ns, action, True))
        choice = Choice(action, log_probability, 1, 0, head.seen)
        effective_ns = self._pipeline.first_tick_ns(head.tick_ns, self._pipeline.latency_ns)
        if state.tick_ns < effective_ns:
            self._early = (effective_ns, choice)
        else:
            context.soon(lambda _: self._credit(state, choice))

    def _credit(self, state: State, choice: Choice | None) -> None:
        """Close the open transition at this state. Of two choices in one state, the later is the one that acts."""
        before, self._early, self._open = self._open, None, choice and (state, choice)
        if before and before[0] is not state and self._learns and not state.greedy:
            self._reporter.report(*before, state, choice, self._share.version)
