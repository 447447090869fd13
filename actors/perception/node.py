"""The node that turns each observation into a state."""

from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from midstride.actors.perception.dict_states import DictPerception, StateSpec
from midstride.actors.perception.history import Perception, PerceptionConfig
from midstride.runtime.arrays import Action, Array, Arrays
from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.experience import PERSON
from midstride.runtime.messages import Command, Fields, Observation, State, build, from_optional_fields, to_fields
from midstride.runtime.node import Context, Handler
from midstride.runtime.readings import Captured


class Perceiver(Protocol):
    """Makes states. The node calls it like this:

    for each episode:
        perceiver.begin_episode()
        for each observation:
            state = perceiver.perceive(...)
            perceiver.chosen(action)            # for each command, if states hold chosen actions
    """

    @property
    def size(self) -> int:
        """The number of values in a state."""
        ...

    @property
    def features(self) -> int | None:
        """As `Problem.features`."""
        ...

    @property
    def state_spec(self) -> StateSpec | None:
        """None for flat states."""
        ...

    @property
    def wild(self) -> bool:
        """Whether the last reading was far outside its range."""
        ...

    def begin_episode(self) -> None: ...

    def chosen(self, action: Action) -> None: ...

    def perceive(
        self, observation: object, applied: Action, age_s: float, tick_ns: Nanos = 0, captured_ns: Captured = None
    ) -> Array | Arrays | None:
        """None if the reading gives no usable state. `age_s` is the time from its read until `tick_ns`."""
        ...

    def save(self) -> Fields: ...

    def restore(self, saved: Fields) -> None: ...


def make_perception(
    config: PerceptionConfig, observations: Space[Any], actions: "Box | Discrete[Any]", safe: Action
) -> Perceiver:
    if config.flatten:
        return Perception(config, observations, actions, safe)
    return DictPerception(config, observations, safe)


class PerceptionNode:
    """It takes observations, and commands too if the state holds chosen actions."""

    outputs = ("states",)
    state_version = 1

    def __init__(self, context: Context, perception: Perceiver, cost_ns: Nanos) -> None:
        self.handlers: dict[type, Handler] = {Observation: self._on_observation, Command: self._on_command}
        self.callbacks: dict[str, Handler] = {}
        self._context = context
        self._perception = perception
        self._cost_ns = cost_ns
        self._episode = -1
        self._last: State[Any] | None = None

    def gauges(self) -> Fields:
        return {}

    def close(self) -> None:
        pass

    def save(self, limit_bytes: int) -> Fields:
        return {"perception": self._perception.save(), "episode": self._episode, "last": to_fields(self._last)}

    def restore(self, saved: Fields) -> None:
        self._perception.restore(saved["perception"])
        self._episode = saved["episode"]
        self._last = from_optional_fields(State, saved["last"])

    def _on_command(self, command: Command) -> None:
        outranked = self._last is not None and self._last.acted_by == PERSON and command.acted_by != PERSON
        if command.action is not None and command.episode == self._episode and not outranked:
            self._perception.chosen(command.action)

    def _on_observation(self, observation: Observation) -> None:
        episode, tick_ns, read_ns, total, ending, gaps, greedy, applied, value, acted_by, captured_ns, _ = observation
        context, perception = self._context, self._perception
        if episode != self._episode:
            self._episode = episode
            self._last = None
            perception.begin_episode()
        elif self._last and self._last.ending:
            context.send(self._last)
            return
        context.spend(self._cost_ns)
        age_s = (tick_ns - read_ns) / SECOND if tick_ns > read_ns else 0.0
        state = perception.perceive(value, applied, age_s, tick_ns, captured_ns)
        if perception.wild:
            context.counts["wild_readings"] += 1
        elif state is None:
            context.counts["states_not_finite"] += 1
        if state is not None:
            fields = (episode, tick_ns, read_ns, total, ending, gaps, greedy, state, applied, acted_by)
            self._last = build(State, fields)
            context.send(self._last)
        elif ending:  # it must still be acknowledged, but the gap keeps anything from being learned from it
            context.send(State(episode, tick_ns, read_ns, total, ending, -1, greedy, np.empty(0)))
