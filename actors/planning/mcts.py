"""The policy that searches, from the state in which its action will land."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.network import forward_s
from midstride.actors.planning.model import Model
from midstride.actors.planning.search import FAILED, LOST, Tree, conclude, grow, new_tree, plant
from midstride.actors.policy import Policy
from midstride.runtime.arrays import Array, Weights
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Choice

_TREE_S, _PYTHON_STEP_S = 3e-7, 2e-5
_TRIAL = 24


@dataclass(frozen=True)
class SearchBudget:
    """How much a decision thinks, and when it takes effect."""

    least: int
    most: int
    """Simulations. If the two differ, the search decides."""
    capacity: int
    """Nodes in the tree."""
    thinking_s: float
    """In each period."""
    periods: int = 1
    """For one decision. It answers in the last, and meanwhile the action before it goes on."""
    delay: int = 0
    """Whole periods between an answer and its effect."""


def simulation_s(layout: Array, model: Model, periods: int) -> float:
    """A fixed model of the time of one simulation."""
    return _TREE_S + forward_s(layout) + periods * (3e-8 if model.compiled else _PYTHON_STEP_S)


class MctsPolicy(Policy):
    """A `Policy` and an `AnytimePolicy`. Needs the weights "network", "normaliser" and "scales".

    It takes the most visited action. While every reward has been 0 it draws one by the visits, unless `greedy`.
    A choice that comes from a search has as extras one float32 array: the root's state, each action's share of the
    visits, and the root's value.
    """

    choose_s = 1.5e-5

    def __init__(
        self,
        model: Model,
        layout: Array,
        schedule: SearchBudget,
        discount: float,
        safe_action: int,
        greedy: bool = False,
    ) -> None:
        self.tree = new_tree(
            model, layout, schedule.capacity, discount, schedule.periods, schedule.least, schedule.most
        )
        self.thinking_s, self.simulation_s = schedule.thinking_s, simulation_s(layout, model, schedule.periods)
        self.notices: list[str] = []
        self._trouble = ""
        """Why the model failed in this decision, if it did."""
        self._model, self._schedule, self._safe, self._greedy = model, schedule, safe_action, greedy
        self._pending = np.zeros(schedule.delay + schedule.periods - 1, np.int64)
        """The action of each period from a decision's state until its own action lands."""
        self._failures, self._wanders = 0, False
        self.begin_episode()

    def begin_episode(self) -> None:
        self._pending[:] = self._action = self._safe
        self._phase, self._last = 0, -1

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        """A short search with no deadline, to try out the model before a run. Raises BadInput if the model fails."""
        for _ in range(self._schedule.periods):
            self.start(weights, state)
            self.think(weights, 0 if self._phase else _TRIAL)
            if self._trouble:
                raise BadInput(self._trouble)
            choice = self.answer(rng, defaultdict(int))
        return choice

    def start(self, weights: Weights, state: Array) -> None:
        if self._phase:
            return
        self._trouble, self._wanders = "", not self._greedy and weights["scales"][LOST]
        network = weights["network"], weights["normaliser"], weights["scales"]
        if plant(*self._own_tree(), *network, state, self._pending, self._last) == FAILED:
            self._trouble = self._model.trouble()

    def think(self, weights: Weights, simulations: int) -> int:
        if self._trouble:
            return 0
        made = grow(*self._own_tree(), weights["network"], weights["normaliser"], weights["scales"], simulations)
        if made == FAILED:
            self._trouble = self._model.trouble()
        return max(made, 0)

    def answer(self, rng: Generator, counts: dict[str, float]) -> Choice:
        self._phase = 0 if self._trouble else (self._phase + 1) % self._schedule.periods
        if self._trouble:
            choice = self._give_up(counts)
        elif self._phase:
            choice = Choice(self._action)
        else:
            choice = self._decide(rng, counts)
        if len(pending := self._pending):
            if delay := self._schedule.delay:
                pending[: delay - 1] = pending[1:delay]
            pending[max(delay - 1, 0) :] = self._action
        return choice

    def _own_tree(self) -> Tree:
        """A tree out of a keyframe holds the model's address in another process."""
        self.tree.head["model"] = self._model.address
        return self.tree

    def _decide(self, rng: Generator, counts: dict[str, float]) -> Choice:
        _, nodes, edges, states, *_ = self.tree
        size = states.shape[1]
        extras = np.empty(size + edges.shape[1] + 1, np.float32)
        extras[:size] = states[0]
        uniform = rng.random() if self._wanders else -1.0
        action = self._action = self._last = conclude(nodes, edges, uniform, extras[size:])
        searched = nodes[0]["count"] > 1
        counts["searches" if searched else "policy_alone"] += 1
        log_probability = math.log(max(extras[size + action], 1e-30)) if self._wanders else 0.0
        return Choice(action, log_probability, extras=extras if searched else None)

    def _give_up(self, counts: dict[str, float]) -> Choice:
        self._action, self._last = self._safe, -1
        self._failures += 1
        counts["model_failures"] += 1
        if math.log10(self._failures).is_integer():
            self.notices.append(f"{self._trouble} The safe action was taken (failures so far: {self._failures:,}).")
        return Choice(self._safe)
