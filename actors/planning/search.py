"""Monte Carlo tree search with a network's priors and values.

The selection rule is AlphaZero's PUCT (Silver et al. 2018). Action values are normalised by their range in the tree,
as in MuZero (Schrittwieser et al. 2020), so that rewards may have any units.

`set_root` begins a decision, `simulate` adds a vertex for each simulation, and `root_action` gives the answer. The
first two take all the fields of a `Tree`.

A subtree that has been explored to all its ends is *solved*: its value is exact, and simulations go elsewhere. So a
tree of n vertices is solved by n simulations, and the answer is then that of exhaustive search.
"""

import math

import numpy as np

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.network import forward
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.actors.planning.model import advance
from midstride.actors.planning.tree import DEEPEST, clear_vertex, keep_subtree
from midstride.runtime.arrays import Array

# The places in the weight "scales". A state's value is BASELINE + UNIT × the network's last output.
UNIT = 0
BASELINE = 1
EXPLORATION = 2
"""PUCT's c."""
REWARD = 3
"""The size of a typical reward."""
FAMILIARITY = 4
"""Taken off the value of the most ordinary of states. Unusual states lose less."""
UNINFORMED = 5
"""1 while every reward has been 0, so that nothing tells actions apart."""
SCALES = 6

FAILED = -1
"""Returned when the model failed. `Model.trouble` says why."""
_UNIFORM = 0.1  # share of each prior, so that no action is ruled out for good
_MATCH = 1e-3  # in standard deviations: a state this near to the one predicted keeps its subtree
_JUDGE_EVERY = 8  # simulations between two checks of an adaptive budget


@kernel
def set_root(
    header: Array, vertices: Array, edges: Array, states: Array, path: Array, exchange: Array,
    layout: Array, activations: Array,
    parameters: Array, normaliser: Array, scales: Array, state: Array, pending: Array, last: int,
) -> int:  # fmt: skip
    """Root the tree at the state that `state` becomes after a period of each `pending` action. Returns 0 or FAILED.

    Args:
        parameters, normaliser, scales: the weights "network", "normaliser" and "scales".
        state: [state size], unnormalised.
        pending: [periods], the actions that will be in force before this decision's own takes effect.
        last: the action chosen at the old root. If it leads to the new root, its subtree is kept. -1 keeps nothing.
    """
    tree = header[0]
    width = states.shape[1]
    kept = edges[0, last]["child"] if last >= 0 and tree["size"] else 0
    tree["done"] = 0
    tree["low"], tree["high"] = np.inf, -np.inf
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
    size = 0
    if kept and vertices[kept]["count"] > 1 and _matches_root(states, kept, normaliser):
        size = keep_subtree(vertices, edges, states, tree["size"], kept)
    if not size or size + tree["most"] > len(vertices):
        size = 0
        clear_vertex(vertices, edges, 0)
    tree["network_value"] = _evaluate(edges, states, 0, layout, activations, parameters, normaliser, scales)
    if not size:
        vertices[0]["value"] = tree["network_value"]
    tree["size"] = max(size, 1)
    for action in range(edges.shape[1]):
        if edges[0, action]["child"]:
            q = edges[0, action]["q"]
            tree["low"], tree["high"] = min(tree["low"], q), max(tree["high"], q)
    return 0


@kernel
def simulate(
    header: Array, vertices: Array, edges: Array, states: Array, path: Array, exchange: Array,
    layout: Array, activations: Array,
    parameters: Array, normaliser: Array, scales: Array, count: int,
) -> int:  # fmt: skip
    """Simulate `count` times, or fewer if the search is over. Returns how many, or FAILED.

    The result does not depend on how the simulations are split between calls.
    """
    tree = header[0]
    width = states.shape[1]
    discount = tree["discount"] ** tree["repeat"]
    for made in range(count):
        done = tree["done"]
        if done >= tree["most"] or not vertices[0]["unsolved"]:
            return made
        if done >= tree["least"] and done % _JUDGE_EVERY == 0 and _budget_is_spent(header, vertices, edges, scales):
            return made
        depth, leaf = _descend(header, vertices, edges, path, scales[EXPLORATION])
        if not leaf:
            leaf = tree["size"]
            parent, action = path[depth - 1, 0], path[depth - 1, 2]
            clear_vertex(vertices, edges, leaf)
            vertex = vertices[leaf]
            source = parent
            weight = 1.0
            for _ in range(tree["repeat"]):
                if not advance(tree["model"], exchange, states[source], action):
                    tree["size"] = 0
                    return FAILED
                for i in range(width):
                    states[leaf, i] = exchange[width + 1 + i]
                vertex["reward"] += weight * exchange[2 * width + 1]
                source = leaf
                weight = weight * tree["discount"]
                if exchange[2 * width + 2]:
                    vertex["unsolved"] = 0
                    break
            if vertex["unsolved"]:
                vertex["value"] = _evaluate(edges, states, leaf, layout, activations, parameters, normaliser, scales)
            vertex["parent"] = parent
            edges[parent, action]["child"] = leaf
            tree["size"] += 1
        _back_up(header, vertices, edges, path, depth, vertices[leaf]["value"], discount)
        tree["done"] += 1
    return count


@kernel
def root_action(vertices: Array, edges: Array, uniform: float, targets: Array) -> int:
    """Choose the root's action, and fill `targets`, [actions + 1], with the shares of the visits and the root's value.

    With a `uniform` in [0, 1), the action is drawn by its share. With -1, it is the one with the largest. A solved
    action that turned out worse than another gets no share. With no visits, the shares are the network's priors.
    """
    actions = edges.shape[1]
    top = -np.inf
    for action in range(actions):
        if edges[0, action]["child"]:
            top = max(top, edges[0, action]["q"])
    total = 0.0
    returns = 0.0
    best = 0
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
    if uniform < 0:
        return best
    for action in range(actions):
        uniform -= targets[action]
        if uniform < 0:
            return action
    return best


@inner
def _matches_root(states: Array, index: int, normaliser: Array) -> bool:
    """Whether a vertex's state is the root's, within _MATCH. A sensor that has never varied must match exactly."""
    for i in range(states.shape[1]):
        error = abs(states[index, i] - states[0, i])
        if error * normaliser[1, i] > _MATCH or (error and not normaliser[1, i]):
            return False
    return True


@inner
def _evaluate(
    edges: Array, states: Array, index: int, layout: Array, activations: Array,
    parameters: Array, normaliser: Array, scales: Array,
) -> float:  # fmt: skip
    """Set a vertex's priors, and return its value."""
    normalise(normaliser, states[index], at(activations, 0))
    forward(layout, parameters, activations)
    outputs = at(activations, layout[-1]["writes"])
    actions = edges.shape[1]
    largest = outputs[0]
    total = 0.0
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
            spread += activations[0, i] * activations[0, i]
        value -= scales[FAMILIARITY] / (1 + spread / (4 * states.shape[1]))
    return value


@inner
def _descend(header: Array, vertices: Array, edges: Array, path: Array, exploration: float) -> tuple[int, int]:
    """Follow PUCT down from the root, and fill `path`. Returns its length, and its last vertex, or 0 for a new one."""
    # Stretching the bonus by Q's range is the same as normalising Q.
    stretch = exploration * max(header[0]["high"] - header[0]["low"], 1e-30)
    index = 0
    for depth in range(DEEPEST):
        vertex = vertices[index]
        bonus = stretch * math.sqrt(vertex["count"])
        chosen, top = -1, -np.inf  # PUCT's choice, and its score
        followed, top_unsolved = -1, -np.inf  # the best of the unsolved actions, which gets the simulation
        for action in range(edges.shape[1]):
            edge = edges[index, action]
            advantage = edge["q"] - vertex["value"] if edge["child"] else 0.0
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
def _back_up(
    header: Array, vertices: Array, edges: Array, path: Array, depth: int, value: float, discount: float
) -> None:
    """Carry a leaf's `value` up the first `depth` steps of `path`, and mark what is now solved."""
    low, high = header[0]["low"], header[0]["high"]
    for step in range(depth - 1, -1, -1):
        index, chosen, followed = path[step, 0], path[step, 1], path[step, 2]
        vertex = vertices[index]
        edge = edges[index, followed]
        child = vertices[edge["child"]]
        edge["q"] = q = child["reward"] + discount * child["value"]
        low, high = min(low, q), max(high, q)
        # Where PUCT chose a solved action, that gets the visit, and its sibling only got the simulation.
        value = child["reward"] + discount * value if chosen == followed else edges[index, chosen]["q"]
        edges[index, chosen]["visits"] += 1
        vertex["count"] += 1
        vertex["value"] += (value - vertex["value"]) / vertex["count"]
        if not child["unsolved"]:
            edge["solved"] = 1
            vertex["unsolved"] -= 1
            if not vertex["unsolved"]:
                for action in range(edges.shape[1]):
                    q = max(q, edges[index, action]["q"])
                vertex["value"] = value = q
    header[0]["low"], header[0]["high"] = low, high


@inner
def _budget_is_spent(header: Array, vertices: Array, edges: Array, scales: Array) -> bool:
    """The adaptive budget: whether the leading action can no longer be caught within what this decision deserves.

    A decision deserves from `least` to `most` simulations, on a log scale, by a doubt between 0 and 1. Doubt is high
    where the search contradicts the network's priors or value, and where the two leading actions are close.
    """
    tree = header[0]
    total = vertices[0]["count"] - 1
    first, second = 0, 0  # the visits of the two leading actions
    surprise = 0.0
    for action in range(edges.shape[1]):
        visits = edges[0, action]["visits"]
        first, second = max(first, visits), max(second, min(first, visits))
        surprise += max(visits / total - edges[0, action]["prior"], 0.0)
    error = abs(vertices[0]["value"] - tree["network_value"])
    wrong = max(surprise, error / (error + scales[REWARD]))
    close = second / first
    doubt = 1 - (1 - wrong) * (1 - close / 2)
    deserved = tree["least"] * (tree["most"] / tree["least"]) ** doubt
    return bool(first - second > deserved - tree["done"])
