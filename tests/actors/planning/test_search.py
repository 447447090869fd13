import math
from collections import defaultdict

import numpy as np
import pytest

from midstride.actors.nets.network import initialise, mlp
from midstride.actors.perception.normaliser import Statistics
from midstride.actors.planning.mcts import MctsPolicy, SearchBudget
from midstride.actors.planning.model import Model
from midstride.actors.planning.tree import DEEPEST


class Searcher:
    """With `rng` the network is random and badly wrong. Without, it has uniform priors and gives every state 0."""

    def __init__(self, step, actions, budget, rng=None, discount=0.9, exploration=1.0, size=1, **schedule):
        least, most = budget if isinstance(budget, tuple) else (budget, budget)
        self.layout = layout = mlp(size, (8,), actions + 1)
        schedule = SearchBudget(least, most, schedule.pop("capacity", 8 * most + 64), 1.0, **schedule)
        self.policy = MctsPolicy(Model(step, size), layout, schedule, discount, safe_action=0)
        self.tree, self.counts = self.policy.tree, defaultdict(int)
        self.weights = {
            "network": initialise(layout, rng or np.random.default_rng(0), head_gain=5.0 if rng else 0.0),
            "normaliser": Statistics(size, enabled=False).normaliser,
            "scales": np.array([1.0, 0.0, exploration, 1.0, 0.0, 0.0]),
        }

    def bias(self, *outputs):
        head = self.layout[-1]
        self.weights["network"][head["start"] + head["inputs"] * head["outputs"] :][: len(outputs)] = outputs
        return self

    def decide(self, *state, pieces=(10**6,)):
        self.policy.start(self.weights, np.array(state, np.float32))
        self.made = sum(self.policy.think(self.weights, piece) for piece in pieces)
        return self.policy.answer(np.random.default_rng(0), self.counts)


class Table:
    """A random tree whose vertices are numbered as in a heap. Some branches end early."""

    def __init__(self, rng, actions, depth):
        self.actions, count = actions, (actions ** (depth + 1) - 1) // (actions - 1)
        self.rewards, self.ends = rng.normal(size=count), rng.random(count) < 0.15
        self.ends[count - actions**depth :] = True

    def __call__(self, state, action):
        child = int(state[0]) * self.actions + action + 1
        return [child], self.rewards[child], self.ends[child]

    def exhaustive(self, vertex, discount):
        """Each action's value, and the number of vertices below."""
        values, vertices = [], 0
        for action in range(self.actions):
            (child,), reward, ends = self([vertex], action)
            later, below = ([0], 0) if ends else self.exhaustive(child, discount)
            values.append(reward + discount * max(later))
            vertices += 1 + below
        return values, vertices


def walk(state, action):
    x = state[0] + (action - 1)
    return (x,), -abs(x - 7.0), False


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_exhaustive_search_whatever_the_network_says(seed):
    rng = np.random.default_rng(seed)
    table = Table(rng, actions=int(rng.integers(2, 5)), depth=int(rng.integers(1, 5)))
    searcher = Searcher(table, table.actions, 400, rng, exploration=rng.choice([0, 0.05, 1]))
    vertex, ended, fresh = 0, False, True
    while not ended:
        values, vertices = table.exhaustive(vertex, 0.9)
        choice = searcher.decide(vertex)
        assert choice.action == np.argmax(values)
        assert choice.extras[-1] == pytest.approx(max(values), abs=1e-5)
        assert searcher.tree.edges[0]["q"] == pytest.approx(values)
        assert searcher.made == (vertices if fresh else 0)  # the kept subtree is already solved
        (vertex,), _, ended = table([vertex], choice.action)
        fresh = False


def test_three_simulations_by_hand():
    # The first tries action 0 and gets -1. The root's mean is then -0.5, so the untried action is better, and gets 2.
    # The third follows that, and adds its action 0: the child's mean is (0 - 1) / 2, and so Q = 2 + 0.5 × -0.5.
    searcher = Searcher(lambda state, action: ((state[0] + 1,), 3.0 * action - 1, False), 2, 3, discount=0.5)
    choice = searcher.decide(0)
    assert searcher.tree.edges[0]["visits"].tolist() == [1, 2]
    assert searcher.tree.edges[0]["q"].tolist() == [-1, 1.75]
    assert choice.action == 1
    assert choice.extras == pytest.approx([0, 1 / 3, 2 / 3, (-1 + 2 * 1.75) / 3])


def test_the_answer_does_not_depend_on_the_pieces():
    for budget in (100, (8, 200)):
        whole, split = (Searcher(walk, 3, budget, np.random.default_rng(1)) for _ in range(2))
        assert np.array_equal(whole.decide(0).extras, split.decide(0, pieces=[1, 7, 0, 8, 13, 500, 3]).extras)
        assert whole.made == split.made > 0


def test_no_simulations_gives_the_policys_own_action_and_nothing_to_learn():
    searcher = Searcher(walk, 3, 50).bias(1, 0, -1)
    choice = searcher.decide(0, pieces=())
    assert (choice.action, choice.extras, searcher.counts["policy_alone"]) == (0, None, 1)
    assert searcher.decide(0).action == 2


@pytest.mark.parametrize("seed", range(5))
def test_a_kept_subtree_is_whole_and_true_to_the_model(seed):
    searcher, x, kept = Searcher(walk, 3, 40, np.random.default_rng(seed), capacity=150), 0, 0
    _, vertices, edges, states, *_ = searcher.tree
    for _ in range(30):
        x += searcher.decide(x).action - 1
        size = searcher.tree.header[0]["size"]
        kept += size > 41
        assert size <= 150
        assert sorted(edges[:size]["child"][edges[:size]["child"] > 0]) == list(range(1, size))
        assert (edges[:size]["visits"].sum(1) == vertices[:size]["count"] - 1).all()
        for parent, action in zip(*np.nonzero(edges[:size]["child"]), strict=True):
            child = edges[parent, action]["child"]
            assert vertices[child]["parent"] == parent
            assert ((states[child, 0],), vertices[child]["reward"], False) == walk(states[parent], action)
    assert kept > 10


def test_a_surprise_or_a_new_episode_drops_the_tree():
    searcher = Searcher(walk, 3, 40)
    x = searcher.decide(0).action - 1
    x += searcher.decide(x).action - 1
    assert searcher.tree.edges[0]["visits"].sum() > 40
    x += searcher.decide(x + 0.5).action - 0.5
    assert searcher.tree.edges[0]["visits"].sum() == 40
    searcher.policy.begin_episode()
    searcher.decide(x)
    assert searcher.tree.edges[0]["visits"].sum() == 40


def test_depth_is_bounded():
    searcher = Searcher(lambda state, action: ((state[0] + 1,), 1.0, False), 1, 3 * DEEPEST, discount=1.0)
    searcher.decide(0)
    assert (searcher.made, searcher.tree.states.max()) == (3 * DEEPEST, DEEPEST)


@pytest.mark.parametrize(("periods", "delay"), [(1, 1), (1, 3), (3, 0), (2, 2), (2, 5)])
def test_the_root_is_where_the_action_lands(periods, delay):
    searcher = Searcher(walk, 3, 60, periods=periods, delay=delay)
    x, in_flight, foreseen, seen = 0, [0] * delay, {}, []
    for tick in range(40):
        seen.append(x)
        choice = searcher.decide(x)
        assert (choice.extras is not None) == (tick % periods == periods - 1)
        if choice.extras is not None:
            foreseen[tick + delay] = choice.extras[0]
        in_flight.append(choice.action)
        x += in_flight.pop(0) - 1
    assert all(seen[tick] == root for tick, root in foreseen.items() if tick < 40)
    assert abs(x - 7) < periods


def test_a_long_edge_discounts_within_itself():
    searcher = Searcher(lambda state, action: ((state[0] + 1,), 1.0, state[0] >= 5), 1, 9, discount=0.5, periods=2)
    searcher.decide(0)
    assert searcher.decide(1).extras.tolist() == [1, 1, 1 + 0.5 + 0.25 + 0.125 + 0.0625]


def test_adaptive_thinks_longer_when_close_or_wrong():
    def made(prize, *bias):
        def step(state, action):  # only the first action matters
            return (state[0] + 1,), -prize * (action == 0 and state[0] == 0), False

        searcher = Searcher(step, 2, (16, 1024), exploration=0.3).bias(*bias)
        assert searcher.decide(0).action == 1 or not prize
        return searcher.made

    sure, close, wrong_policy, wrong_value = made(1, -5, 5), made(0, 0, 0), made(1, 5, -5), made(1, -5, 5, -20)
    assert sure == 16
    assert min(close, wrong_policy, wrong_value) >= 4 * sure


def test_ordinary_states_lose_their_familiarity():
    searcher = Searcher(lambda state, action: ((2.0 * action,), 0.0, False), 2, 2, discount=1.0)
    searcher.weights["scales"][4] = 3
    searcher.bias(0.1, 0).decide(0)
    assert searcher.tree.edges[0]["q"].tolist() == [-3, -1.5]


def test_it_wanders_only_while_lost():
    searcher, rng = Searcher(walk, 3, 0).bias(0, math.log(3), -30), np.random.default_rng(0)
    state = np.zeros(1, np.float32)
    assert {searcher.policy.choose(searcher.weights, state, rng).action for _ in range(20)} == {1}
    searcher.weights["scales"][5] = 1
    choices = [searcher.policy.choose(searcher.weights, state, rng) for _ in range(1000)]
    assert np.mean([it.action for it in choices]) == pytest.approx(0.75, abs=0.05)
    assert all(math.exp(it.log_probability) == pytest.approx((0.25, 0.75)[it.action], abs=1e-5) for it in choices)


def test_a_much_visited_action_is_dropped_once_it_proves_fatal():
    def step(state, action):  # action 0 leads into a trap that pays at first, and ends four steps later
        steps, trapped = state[0] + 1, state[1] or (state[0] == 0 and action == 0)
        return (steps, trapped), (-100 if steps == 4 else 1) * trapped, trapped and steps == 4

    searcher = Searcher(step, 2, 30, size=2, exploration=100).bias(5, -5)
    choice = searcher.decide(0, 0)
    assert searcher.tree.edges[0]["visits"].argmax() == 0
    assert (choice.action, choice.extras[2:].tolist()) == (1, [0, 1, 0])
