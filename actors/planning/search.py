"""The tree search: PUCT over a model, with a network's priors and values, in preallocated arrays.

`plant` sets the root, `grow` adds a node for each simulation, and `conclude` reads off the answer. All three take the
fields of a `Tree`. The root is node 0, and a parent always comes before its children.

A subtree that has been explored to all its ends is *solved*: its value is exact, and simulations go elsewhere. So a
tree of n nodes is solved by n simulations, and the answer is then that of exhaustive search.
"""

import math
from typing import NamedTuple

import numpy as np

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.network import forward, new_tape
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.actors.planning.model import Model, advance
from midstride.runtime.arrays import Array

NODE = np.dtype(
    [
        ("value", np.float64),  # the mean of the network's value and of the returns backed up; exact if solved
        ("reward", np.float64),  # on the way in
        ("count", np.int32),  # of the terms in that mean
        ("parent", np.int32),
        ("unsolved", np.int32),  # actions; 0 also at the end of an episode
        ("moved", np.int32),  # where `plant` put it, or -1
    ]
)
EDGE = np.dtype(
    [("q", np.float64), ("prior", np.float32), ("visits", np.int32), ("child", np.int32), ("solved", np.int32)]
)
HEAD = np.dtype(
    [
        ("model", np.int64),  # the address of its function
        ("repeat", np.int64),  # periods for which an action is kept, and so the length of an edge
        ("discount", np.float64),  # of one period
        ("least", np.int64),  # simulations for each decision; if these two differ, the budget is adaptive
        ("most", np.int64),
        ("size", np.int64),  # nodes in use
        ("done", np.int64),  # simulations since `plant`
        ("low", np.float64),  # the range of Q, by which it is normalised
        ("high", np.float64),
        ("guess", np.float64),  # the network's value of the root
    ]
)
UNIT, BASELINE, EXPLORATION, REWARD, FAMILIARITY, LOST = range(6)
"""In the weights' "scales". A value is BASELINE + UNIT × the last output, less FAMILIARITY for the most ordinary of
states. EXPLORATION is PUCT's c, and REWARD the size of a typical one. LOST is 1 while nothing tells actions apart."""
FAILED = -1
"""Returned when the model failed. `Model.trouble` says why."""
DEEPEST = 100
"""Edges below the root. It bounds the time of one simulation."""

_UNIFORM = 0.1  # share of each prior, so that no action is ruled out for good
_MATCH = 1e-3  # of a deviation: a state this near to the one foreseen keeps its subtree
_JUDGE_EVERY = 8


class Tree(NamedTuple):
    head: Array
    """One HEAD."""
    nodes: Array
    edges: Array
    """[nodes, actions]."""
    states: Array
    """[nodes, state size]."""
    path: Array
    """[DEEPEST, 3]: a node, the action that PUCT chose, and the action that was followed."""
    exchange: Array
    """The model's."""
    layout: Array
    """The network's. Its outputs are a logit for each action, and then the value."""
    tape: Array


def node_bytes(state_size: int, actions: int) -> int:
    return NODE.itemsize + actions * EDGE.itemsize + 8 * state_size


def new_tree(model: Model, layout: Array, capacity: int, discount: float, repeat: int, least: int, most: int) -> Tree:
    """`capacity` is in nodes, and more than `most`. The model must outlive the tree."""
    head = np.array([(model.address, repeat, discount, least, most, 0, 0, 0, 0, 0)], HEAD)
    edges, states = np.zeros((capacity, layout["outputs"][-1] - 1), EDGE), np.zeros((capacity, layout["inputs"][0]))
    path = np.zeros((DEEPEST, 3), np.int64)
    return Tree(head, np.zeros(capacity, NODE), edges, states, path, model.exchange, layout, new_tape(layout, 1))


@kernel
def plant(
    head: Array, nodes: Array, edges: Array, states: Array, path: Array, exchange: Array, layout: Array, tape: Array,
    parameters: Array, normaliser: Array, scales: Array, state: Array, pending: Array, last: int,
) -> int:  # fmt: skip
    """Root the tree at the state that `state` becomes after a period of each `pending` action. Returns 0 or FAILED.

    If the old root's action `last` leads there, its subtree is kept. Give -1 to keep nothing.
    """
    tree, width = head[0], states.shape[1]
    kept = edges[0, last]["child"] if last >= 0 and tree["size"] else 0
    tree["done"], tree["low"], tree["high"] = 0, np.inf, -np.inf
    for i in range(width):
        states[0, i] = state[i]
    for action in pending:
        if not advance(tree["model"], exchange, states[0], action):
            tree["size"] = 0
            return FAILED
        if exchange[2 * width + 2]:  # the episode will be over, so any answer will do
            break
        for i in range(width):
            states[0, i] = exchange[width + 1 + i]
    for i in range(width if kept else 0):
        error = abs(states[kept, i] - states[0, i])
        if error * normaliser[1, i] > _MATCH or (error and not normaliser[1, i]):
            kept = 0
            break
    size = _keep(nodes, edges, states, tree["size"], kept) if kept and nodes[kept]["count"] > 1 else 0
    if not size or size + tree["most"] > len(nodes):
        size = 0
        _clear(nodes, edges, 0)
    tree["guess"] = _evaluate(edges, states, 0, layout, tape, parameters, normaliser, scales)
    if not size:
        nodes[0]["value"] = tree["guess"]
    tree["size"] = max(size, 1)
    for action in range(edges.shape[1]):
        if edges[0, action]["child"]:
            q = edges[0, action]["q"]
            tree["low"], tree["high"] = min(tree["low"], q), max(tree["high"], q)
    return 0


@kernel
def grow(
    head: Array, nodes: Array, edges: Array, states: Array, path: Array, exchange: Array, layout: Array, tape: Array,
    parameters: Array, normaliser: Array, scales: Array, count: int,
) -> int:  # fmt: skip
    """Simulate `count` times, or fewer if the search is over. Returns how many, or FAILED.

    The result does not depend on how the simulations are split between calls.
    """
    tree, width = head[0], states.shape[1]
    discount = tree["discount"] ** tree["repeat"]
    for made in range(count):
        done = tree["done"]
        if done >= tree["most"] or not nodes[0]["unsolved"]:
            return made
        if done >= tree["least"] and done % _JUDGE_EVERY == 0 and _settled(head, nodes, edges, scales):
            return made
        depth, leaf = _descend(head, nodes, edges, path, scales[EXPLORATION])
        if not leaf:
            leaf, parent, action = tree["size"], path[depth - 1, 0], path[depth - 1, 2]
            _clear(nodes, edges, leaf)
            node, source, weight = nodes[leaf], parent, 1.0
            for _ in range(tree["repeat"]):
                if not advance(tree["model"], exchange, states[source], action):
                    tree["size"] = 0
                    return FAILED
                for i in range(width):
                    states[leaf, i] = exchange[width + 1 + i]
                node["reward"] += weight * exchange[2 * width + 1]
                source, weight = leaf, weight * tree["discount"]
                if exchange[2 * width + 2]:
                    node["unsolved"] = 0
                    break
            if node["unsolved"]:
                node["value"] = _evaluate(edges, states, leaf, layout, tape, parameters, normaliser, scales)
            node["parent"], edges[parent, action]["child"] = parent, leaf
            tree["size"] += 1
        _back_up(head, nodes, edges, path, depth, nodes[leaf]["value"], discount)
        tree["done"] += 1
    return count


@kernel
def conclude(nodes: Array, edges: Array, uniform: float, targets: Array) -> int:
    """Fill `targets` with each action's share of the visits, and then the root's value. Returns the action.

    It is drawn by its share, given a `uniform` in [0, 1), or has the largest, given -1. A solved action that turned
    out worse than another gets no share, however often it was visited. With no visits, the shares are the policy's.
    """
    actions, top = edges.shape[1], -np.inf
    for action in range(actions):
        if edges[0, action]["child"]:
            top = max(top, edges[0, action]["q"])
    total, returns, best = 0.0, 0.0, 0
    for action in range(actions):
        edge = edges[0, action]
        if top == -np.inf:
            targets[action] = max(edge["prior"] - _UNIFORM / actions, 0.0)
        elif edge["child"] and not (edge["solved"] and edge["q"] < top):
            targets[action] = max(edge["visits"], 1)
        else:
            targets[action] = 0
        total += targets[action]
        returns += targets[action] * edge["q"]
        if (targets[action], edge["q"]) > (targets[best], edges[0, best]["q"]):
            best = action
    for action in range(actions):
        targets[action] /= total
    targets[actions] = returns / total
    for action in range(actions if uniform >= 0 else 0):
        uniform -= targets[action]
        if uniform < 0:
            return action
    return best


@inner
def _clear(nodes: Array, edges: Array, index: int) -> None:
    node = nodes[index]
    node["value"], node["reward"], node["count"], node["unsolved"] = 0.0, 0.0, 1, edges.shape[1]
    for action in range(edges.shape[1]):
        edge = edges[index, action]
        edge["q"], edge["visits"], edge["child"], edge["solved"] = 0.0, 0, 0, 0


@inner
def _evaluate(
    edges: Array, states: Array, index: int, layout: Array, tape: Array,
    parameters: Array, normaliser: Array, scales: Array,
) -> float:  # fmt: skip
    """Set a node's priors, and return its value."""
    normalise(normaliser, states[index], at(tape, 0))
    forward(layout, parameters, tape)
    outputs, actions = at(tape, layout[-1]["writes"]), edges.shape[1]
    largest, total = outputs[0], 0.0
    for action in range(1, actions):
        largest = max(largest, outputs[action])
    for action in range(actions):
        outputs[action] = math.exp(outputs[action] - largest)
        total += outputs[action]
    for action in range(actions):
        edges[index, action]["prior"] = outputs[action] * ((1 - _UNIFORM) / total) + _UNIFORM / actions
    value: float = scales[BASELINE] + scales[UNIT] * outputs[actions]
    if scales[FAMILIARITY]:
        spread = 0.0
        for i in range(states.shape[1]):
            spread += tape[0, i] * tape[0, i]
        value -= scales[FAMILIARITY] / (1 + spread / (4 * states.shape[1]))
    return value


@inner
def _descend(head: Array, nodes: Array, edges: Array, path: Array, exploration: float) -> tuple[int, int]:
    """Fill the path. Returns its length, and the node at its end, or 0 where there is none yet."""
    # Stretching the bonus by Q's range is the same as normalising Q.
    stretch, index = exploration * max(head[0]["high"] - head[0]["low"], 1e-30), 0
    for depth in range(DEEPEST):
        node = nodes[index]
        bonus = stretch * math.sqrt(node["count"])
        chosen, followed, top, top_unsolved = -1, -1, -np.inf, -np.inf
        for action in range(edges.shape[1]):
            edge = edges[index, action]
            advantage = edge["q"] - node["value"] if edge["child"] else 0.0
            score = advantage + bonus * edge["prior"] / (1 + edge["visits"])
            if chosen < 0 or score > top:
                chosen, top = action, score
            if not edge["solved"] and (followed < 0 or score > top_unsolved):
                followed, top_unsolved = action, score
        path[depth, 0], path[depth, 1], path[depth, 2] = index, chosen, followed
        index = edges[index, followed]["child"]
        if not index:
            return depth + 1, 0
    return DEEPEST, index


@inner
def _back_up(head: Array, nodes: Array, edges: Array, path: Array, depth: int, value: float, discount: float) -> None:
    low, high = head[0]["low"], head[0]["high"]
    for step in range(depth - 1, -1, -1):
        index, chosen, followed = path[step, 0], path[step, 1], path[step, 2]
        node, edge = nodes[index], edges[index, followed]
        child = nodes[edge["child"]]
        edge["q"] = q = child["reward"] + discount * child["value"]
        low, high = min(low, q), max(high, q)
        # Where PUCT chose a solved action, that gets the visit, and its sibling only got the simulation.
        value = child["reward"] + discount * value if chosen == followed else edges[index, chosen]["q"]
        edges[index, chosen]["visits"] += 1
        node["count"] += 1
        node["value"] += (value - node["value"]) / node["count"]
        if not child["unsolved"]:
            edge["solved"] = 1
            node["unsolved"] -= 1
            if not node["unsolved"]:
                for action in range(edges.shape[1]):
                    q = max(q, edges[index, action]["q"])
                node["value"] = value = q
    head[0]["low"], head[0]["high"] = low, high


@inner
def _settled(head: Array, nodes: Array, edges: Array, scales: Array) -> bool:
    """The adaptive budget: whether the leading action can no longer be caught within what this decision deserves.

    It deserves from `least` to `most` simulations, on a log scale, by a doubt between 0 and 1.
    """
    tree, total = head[0], nodes[0]["count"] - 1
    first, second, surprise = 0, 0, 0.0
    for action in range(edges.shape[1]):
        visits = edges[0, action]["visits"]
        first, second = max(first, visits), max(second, min(first, visits))
        surprise += max(visits / total - edges[0, action]["prior"], 0.0)
    error = abs(nodes[0]["value"] - tree["guess"])
    wrong, close = max(surprise, error / (error + scales[REWARD])), second / first
    doubt = 1 - (1 - wrong) * (1 - close / 2)
    deserved = tree["least"] * (tree["most"] / tree["least"]) ** doubt
    return bool(first - second > deserved - tree["done"])


@inner
def _keep(nodes: Array, edges: Array, states: Array, size: int, root: int) -> int:
    """Move a subtree to the front, and return its size. The root's state is left as it is."""
    kept, nodes[root]["moved"] = 1, 0
    for index in range(root + 1, size):
        parent = nodes[index]["parent"]
        if parent >= root and nodes[parent]["moved"] >= 0:
            nodes[index]["moved"], nodes[index]["parent"] = kept, nodes[parent]["moved"]
            kept += 1
        else:
            nodes[index]["moved"] = -1
    for index in range(root, size):
        place = nodes[index]["moved"]
        if place < 0:
            continue
        nodes[place] = nodes[index]
        for action in range(edges.shape[1]):
            edges[place, action] = edges[index, action]
            edge = edges[place, action]
            if edge["child"]:
                edge["child"] = nodes[edge["child"]]["moved"]
        for i in range(states.shape[1] if place else 0):
            states[place, i] = states[index, i]
    return kept
