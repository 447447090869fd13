"""Policies that can be stopped at any time, and the part of the actor that stops them by their deadline."""

from typing import Protocol, runtime_checkable

import numpy as np
from numpy.random import Generator

from midstride.actors.policy import Policy
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.durations import Nanos, nanos
from midstride.runtime.experience import Choice
from midstride.runtime.messages import Notice
from midstride.runtime.node import Context

_FORGETTING = 0.995
"""For each decision with no time to think, so that a model which was too slow is tried again now and then."""


@runtime_checkable
class AnytimePolicy(Policy, Protocol):
    """For each state the node calls `start`, then `think` any number of times, then `answer`. It never sees a clock."""

    thinking_s: float
    """The most time to spend on one state."""
    simulation_s: float
    """What the virtual clock charges for one simulation."""
    notices: list[str]
    """For the user. The node takes them out."""

    def start(self, weights: Weights, state: Array) -> None: ...

    def think(self, weights: Weights, simulations: int) -> int:
        """Make this many simulations, or fewer if no more are wanted, and say how many."""
        ...

    def answer(self, rng: Generator, counts: dict[str, float]) -> Choice:
        """The best choice so far. It may add to the run's counts."""
        ...


def bounded(context: Context, policy: Policy, simulation_s: float | None) -> Policy:
    """An ordinary policy is left as it is. `simulation_s` replaces an anytime policy's own figure."""
    return Deadline(context, policy, simulation_s) if isinstance(policy, AnytimePolicy) else policy


class Deadline(Policy):
    """Stands in the node for an anytime policy. It asks for pieces that should each take half of the time left."""

    def __init__(self, context: Context, policy: AnytimePolicy, simulation_s: float | None = None) -> None:
        self._context = context
        self._policy = policy
        self._thinking_ns = nanos(policy.thinking_s)
        self._cost_ns = max(nanos(simulation_s or policy.simulation_s), 1)
        self._paces_ns = (0.0, 0.0)
        """The time of a simulation in the last two pieces. One slow piece may be the machine's fault."""
        self._largest = 1
        """The most simulations to ask for in one piece."""

    def begin_episode(self) -> None:
        self._policy.begin_episode()

    def on_weights(self, weights: Weights) -> None:
        self._policy.on_weights(weights)

    def save(self) -> Arrays | None:
        saved = self._policy.save()
        if saved is None:
            return None
        return saved | {"deadline.paces_ns": np.array(self._paces_ns), "deadline.largest": np.array([self._largest])}

    def restore(self, saved: Arrays) -> None:
        self._paces_ns = tuple(saved["deadline.paces_ns"].tolist())
        self._largest = int(saved["deadline.largest"][0])
        self._policy.restore({name: array for name, array in saved.items() if not name.startswith("deadline.")})

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        context, policy = self._context, self._policy
        deadline = context.now() + self._thinking_ns
        policy.start(weights, state)
        if not self._think(weights, deadline):
            self._paces_ns = (self._paces_ns[0] * _FORGETTING, self._paces_ns[1] * _FORGETTING)
        choice = policy.answer(rng, context.counts)
        while policy.notices:
            context.send(Notice(policy.notices.pop(0)))
        return choice

    def _think(self, weights: Weights, deadline: Nanos) -> int:
        """Gives the number of simulations made."""
        context = self._context
        total = 0
        now = context.now()
        while deadline - now > min(self._paces_ns):
            asked = max(1, min(int((deadline - now) / (2 * max(self._paces_ns) + 1)), self._largest))
            made = self._policy.think(weights, asked)
            context.spend(made * self._cost_ns)
            total += made
            if made:
                before = now
                now = context.now()
                self._paces_ns = (self._paces_ns[1], (now - before) / made)
                self._largest = max(self._largest, 4 * made)
            if made < asked:
                break
        context.counts["simulations"] += total
        return total
