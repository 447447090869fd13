"""The planner's policy: a tree search from the state in which its action will take effect."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.network import forward_s
from midstride.actors.planning.model import Model
from midstride.actors.planning.search import FAILED, UNINFORMED, root_action, set_root, simulate
from midstride.actors.planning.tree import new_tree, restore_tree, save_tree
from midstride.actors.policy import Policy
from midstride.actors.saved_state import as_section, check_version, section, versioned
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Choice

_STATE_VERSION = 1
_TRIAL_SIMULATIONS = 24

# What the virtual clock charges: for a simulation's work in the tree, and for one step of the model.
_TREE_S = 3e-7
_COMPILED_STEP_S = 3e-8
_PYTHON_STEP_S = 2e-5


@dataclass(frozen=True)
class SearchBudget:
    """How much a decision searches, and when it takes effect."""

    least: int
    most: int
    """Simulations for one decision. If the two differ, the search adapts between them."""
    capacity: int
    """Vertices in the tree."""
    thinking_s: float
    """The time to search for in each period."""
    periods: int = 1
    """The periods that one decision takes. It answers in the last, and meanwhile the action before it goes on."""
    delay: int = 0
    """Whole periods between an answer and its effect."""


class MctsPolicy(Policy):
    """An `AnytimePolicy` that reads the weights "network", "normaliser" and "scales".

    It takes the most visited action. While every reward has been 0, it draws one by the visits, unless `greedy`.
    The `extras` of a choice that came from a search are one float32 array, [state size + actions + 1]: the root's
    state, each action's share of the visits, and the root's value.

    Args:
        layout: the network's, from `mlp`. Its outputs are a logit for each action, and then the value.
        discount: γ for one period.
        safe_action: taken before the first decision of an episode, and whenever the model fails.
    """

    choose_s = 1.5e-5

    def __init__(
        self, model: Model, layout: Array, budget: SearchBudget, discount: float, safe_action: int, greedy: bool = False
    ) -> None:
        self.tree = new_tree(model, layout, budget.capacity, discount, budget.periods, budget.least, budget.most)
        self.thinking_s = budget.thinking_s
        step_s = _COMPILED_STEP_S if model.compiled else _PYTHON_STEP_S
        self.simulation_s = _TREE_S + forward_s(layout) + budget.periods * step_s
        self.notices: list[str] = []
        self._model = model
        self._budget = budget
        self._safe_action = safe_action
        self._greedy = greedy
        self._failure = ""
        """Why the model failed in this decision, if it did."""
        self._failures = 0
        self._draws_action = False
        """Whether this decision's action is to be drawn by the visits."""
        self._pending = np.zeros(budget.delay + budget.periods - 1, np.int64)
        """The action of each period from a decision's state until its own action takes effect."""
        self.begin_episode()

    def begin_episode(self) -> None:
        self._pending[:] = self._safe_action
        self._action = self._safe_action
        self._periods_spent = 0
        """On the decision that is under way."""
        self._kept_action = -1
        """The root's action whose subtree the next decision may keep, or -1."""

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        """A short search with no deadline, to try out the model before a run. Raises BadInput if the model fails."""
        for _ in range(self._budget.periods):
            self.start(weights, state)
            self.think(weights, 0 if self._periods_spent else _TRIAL_SIMULATIONS)
            if self._failure:
                raise BadInput(self._failure)
            choice = self.answer(rng, defaultdict(int))
        return choice

    def start(self, weights: Weights, state: Array) -> None:
        if self._periods_spent:
            return
        self._failure = ""
        self._draws_action = not self._greedy and bool(weights["scales"][UNINFORMED])
        network = weights["network"], weights["normaliser"], weights["scales"]
        if set_root(*self.tree, *network, state, self._pending, self._kept_action) == FAILED:
            self._failure = self._model.explain_failure()

    def think(self, weights: Weights, simulations: int) -> int:
        if self._failure:
            return 0
        made = simulate(*self.tree, weights["network"], weights["normaliser"], weights["scales"], simulations)
        if made == FAILED:
            self._failure = self._model.explain_failure()
            return 0
        return made

    def answer(self, rng: Generator, counts: dict[str, float]) -> Choice:
        if self._failure:
            choice = self._give_up(counts)
        elif self._periods_spent + 1 < self._budget.periods:
            self._periods_spent += 1
            choice = Choice(self._action)
        else:
            choice = self._decide(rng, counts)
        if len(self._pending):
            self._advance_pending()
        return choice

    def save(self) -> Arrays:
        decision = [self._action, self._kept_action, self._periods_spent, self._draws_action, self._failures]
        saved: Arrays = {
            "decision": np.array(decision, np.int64),
            "pending": self._pending,
            "notices": np.frombuffer(json.dumps(self.notices).encode(), np.uint8),
        }
        return versioned(_STATE_VERSION, saved | as_section("tree", save_tree(self.tree)))

    def restore(self, saved: Arrays) -> None:
        check_version(self, saved, _STATE_VERSION)
        self._action, self._kept_action, self._periods_spent, draws_action, self._failures = saved["decision"].tolist()
        self._draws_action = bool(draws_action)
        self._pending[:] = saved["pending"]
        self.notices = json.loads(saved["notices"].tobytes())
        restore_tree(self.tree, section("tree", saved))

    def _advance_pending(self) -> None:
        """One period on: the actions in flight move up, and the action just sent fills the rest."""
        in_flight = max(self._budget.delay - 1, 0)
        if in_flight:
            self._pending[:in_flight] = self._pending[1 : in_flight + 1]
        self._pending[in_flight:] = self._action

    def _decide(self, rng: Generator, counts: dict[str, float]) -> Choice:
        tree = self.tree
        size = tree.states.shape[1]
        extras = np.empty(size + tree.edges.shape[1] + 1, np.float32)
        extras[:size] = tree.states[0]
        uniform = rng.random() if self._draws_action else -1.0
        action = root_action(tree.vertices, tree.edges, uniform, extras[size:])
        self._action = self._kept_action = action
        self._periods_spent = 0
        searched = tree.vertices[0]["count"] > 1
        counts["searches" if searched else "policy_alone"] += 1
        log_probability = math.log(max(extras[size + action], 1e-30)) if self._draws_action else 0.0
        return Choice(action, log_probability, extras=extras if searched else None)

    def _give_up(self, counts: dict[str, float]) -> Choice:
        self._action = self._safe_action
        self._kept_action = -1
        self._periods_spent = 0
        self._failures += 1
        counts["model_failures"] += 1
        if math.log10(self._failures).is_integer():  # the 1st, the 10th, the 100th, ...
            self.notices.append(f"{self._failure} The safe action was taken (failures so far: {self._failures:,}).")
        return Choice(self._safe_action)
