"""The nodes of a pipelined network: a stage for each layer, and the actor that turns the last output into commands."""

from collections import deque
from typing import cast

import numpy as np

from midstride.actors.choices import PolicyPair, TransitionSender
from midstride.actors.pipeline.layers import NOTHING, Layer, PipelinePolicy
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy
from midstride.actors.weights import WeightsSubscriber
from midstride.runtime.arrays import Array, Weights, finite
from midstride.runtime.durations import Nanos, nanos
from midstride.runtime.experience import AGENT, Choice
from midstride.runtime.messages import (
    Activation,
    Command,
    Fields,
    Publication,
    State,
    from_fields,
    from_optional_fields,
    to_fields,
)
from midstride.runtime.node import Context, Handler

_DRAW_NS = 3_000


def _same_reading(state: State, other: State | Command | None) -> bool:
    return other is not None and (state.episode, state.tick_ns) == (other.episode, other.tick_ns)


class Stage:
    """Computes one layer. The first stage sets the pace. Each later one starts when its predecessor's output arrives.

    With a layer time, the pace is kept in world time, and an output is held back by a timer. Were a stage simply
    busy for that long, then with a layer time of one period each late message would delay all later ones for good.
    """

    state_version = 1

    def __init__(self, context: Context, pipeline: Pipeline, number: int, expiry_ns: Nanos, fixed: Weights | None):
        """Stages are numbered from 1. `fixed` are the whole network's weights, when there is no learner."""
        self._context = context
        self._pipeline = pipeline
        self._expiry_ns = expiry_ns
        self._layer = Layer(pipeline, number)
        self._layer(*self._layer.made_up())  # a new process has yet to load the kernel
        self._cost_ns = nanos(self._layer.compute_s)
        self._share = WeightsSubscriber(context, pipeline.share(fixed, number) if fixed else fixed)
        self._state: State | None = None
        self._used: State | None = None
        """The last state that the layer read."""
        self._waiting: Activation | None = None
        """An input whose state has yet to arrive."""
        self._answered = True
        self._held_back: deque[Activation] = deque()
        self.handlers: dict[type, Handler] = {
            State: self._lead if number == 1 else self._on_state,
            Activation: self._join if pipeline.reads_state(number) else self._follow,
            Publication: self._share.on_publication,
            Command: self._on_command,
        }
        self.callbacks: dict[str, Handler] = self._share.callbacks | {"release": self._release}

    def gauges(self) -> Fields:
        return self._share.gauges()

    def close(self) -> None:
        pass

    def save(self, limit_bytes: int) -> Fields:
        return {
            "weights": self._share.save(),
            "state": to_fields(self._state),
            "used": to_fields(self._used),
            "waiting": to_fields(self._waiting),
            "answered": self._answered,
            "held_back": [to_fields(output) for output in self._held_back],
        }

    def restore(self, saved: Fields) -> None:
        self._share.restore(saved["weights"])
        self._state = from_optional_fields(State, saved["state"])
        self._used = from_optional_fields(State, saved["used"])
        self._waiting = from_optional_fields(Activation, saved["waiting"])
        self._answered = saved["answered"]
        self._held_back = deque(from_fields(Activation, fields) for fields in saved["held_back"])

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
        self._state = None
        self._used = state
        self._answered = not pipeline.awaits_commands
        self._compute(state, NOTHING, state.value, state.value)

    def _on_command(self, command: Command) -> None:
        if self._used and command.acted_by == AGENT and _same_reading(self._used, command):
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
        state = self._state
        due_ns = self._pipeline.first_tick_ns(before.tick_ns, self._pipeline.layer_ns)
        self._waiting = None
        if state is None or (state.episode, state.tick_ns) < (before.episode, due_ns):
            self._waiting = before
        elif state.episode == before.episode and not state.ending and not _same_reading(state, self._used):
            self._used = state
            self._compute(state, before.value, state.value, np.concatenate((before.seen, state.value)))

    def _compute(self, newest: State | Activation, before: Array, state: Array, seen: Array) -> None:
        context, share, layer_ns = self._context, self._share.weights, self._pipeline.layer_ns
        if share is None:
            return
        due_ns = context.now() + layer_ns
        output = Activation(newest.episode, newest.tick_ns, newest.read_ns, seen, self._layer(share, before, state))
        if not finite(output.value) and finite(before) and finite(state):
            self._share.accept_any()
        if layer_ns:
            self._held_back.append(output)
            context.at(due_ns, self._release)
        else:
            context.spend(self._cost_ns)
            context.send(output)

    def _release(self, _: Nanos) -> None:
        self._context.send(self._held_back.popleft())


class PipelineActor:
    """A transition runs from one decision to the next, and starts at the state in which its action took effect.

    So the critics are ordinary and undelayed. A choice's `extras` are the older states that it was computed from.
    """

    state_version = 1

    def __init__(self, context: Context, pipeline: Pipeline, policy: Policy, greedy: Policy, fixed: Weights | None):
        """Both policies are PipelinePolicy. Their `on_weights` gets the weights that belong to no stage."""
        self._context = context
        self._pipeline = pipeline
        self._policies = PolicyPair(context, policy, greedy)
        self._share = WeightsSubscriber(
            context, pipeline.share(fixed, 0) if fixed else fixed, self._policies.on_weights
        )
        self._transitions = TransitionSender(context)
        self._learns = fixed is None
        self._state: State | None = None
        self._early_choice: Choice | None = None
        """It has overtaken the state in which it takes effect, the first from `_effective_ns` on."""
        self._effective_ns = 0
        self._just_drawn: deque[tuple[State, Choice]] = deque()
        """To be credited once their commands have left, and so before any keyframe."""
        self._open_state: State | None = None
        self._open_choice: Choice | None = None
        """They begin the transition that the next choice will close."""
        self.handlers: dict[type, Handler] = {
            State: self._on_state,
            Activation: self._on_head,
            Publication: self._share.on_publication,
        }
        self.callbacks: dict[str, Handler] = self._share.callbacks | {"credit": self._credit_just_drawn}

    def gauges(self) -> Fields:
        return self._share.gauges()

    def close(self) -> None:
        pass

    def save(self, limit_bytes: int) -> Fields:
        return {
            "weights": self._share.save(),
            "policies": self._policies.save(),
            "transitions": self._transitions.save(),
            "state": to_fields(self._state),
            "early_choice": to_fields(self._early_choice),
            "effective_ns": self._effective_ns,
            "open_state": to_fields(self._open_state),
            "open_choice": to_fields(self._open_choice),
        }

    def restore(self, saved: Fields) -> None:
        self._share.restore(saved["weights"])
        self._policies.restore(saved["policies"])
        self._transitions.restore(saved["transitions"])
        self._state = from_optional_fields(State, saved["state"])
        self._early_choice = from_optional_fields(Choice, saved["early_choice"])
        self._effective_ns = saved["effective_ns"]
        self._open_state = from_optional_fields(State, saved["open_state"])
        self._open_choice = from_optional_fields(Choice, saved["open_choice"])

    def _on_state(self, state: State) -> None:
        if self._state is None or state.episode != self._state.episode:
            self._early_choice = self._open_choice = None
            self._transitions.follows = False
            self._policies.begin_episode(state.greedy)
        self._state = state
        if state.ending:
            self._context.send(Command(state.episode + 1, state.tick_ns, state.read_ns, None, False))
            self._credit(state, None)
        elif self._early_choice and state.tick_ns >= self._effective_ns:
            self._credit(state, self._early_choice)

    def _on_head(self, head: Activation) -> None:
        context, state, share = self._context, self._state, self._share.weights
        if state is None or share is None or state.ending or head.episode != state.episode:
            return
        if not finite(head.value):
            context.counts["activations_not_finite"] += 1
            return
        context.spend(_DRAW_NS)
        drawn = cast(PipelinePolicy, self._policies.active).draw(share, head.value, context.rng)
        if self._policies.unsaved:
            drawn = context.unsaved.result(drawn)
        context.send(Command(head.episode, head.tick_ns, head.read_ns, drawn.action, True))
        choice = Choice(drawn.action, drawn.log_probability, extras=head.seen)
        effective_ns = self._pipeline.first_tick_ns(head.tick_ns, self._pipeline.latency_ns)
        if state.tick_ns < effective_ns:
            self._early_choice = choice
            self._effective_ns = effective_ns
        else:
            self._just_drawn.append((state, choice))
            context.soon(self._credit_just_drawn)

    def _credit_just_drawn(self, _: object) -> None:
        self._credit(*self._just_drawn.popleft())

    def _credit(self, state: State, choice: Choice | None) -> None:
        """Close the open transition at this state. Of two choices in one state, the later is the one that acts."""
        began, chosen = self._open_state, self._open_choice
        self._open_state = state
        self._open_choice = choice
        self._early_choice = None
        same_state = _same_reading(state, began) and not state.ending
        if began and chosen and not same_state and self._learns and not state.greedy:
            self._transitions.send(began, chosen, state, choice, self._share.version)
