"""The search tree, in preallocated arrays. The root is vertex 0, and a parent always comes before its children."""

from typing import NamedTuple

import numpy as np

from midstride.actors.nets.compiled import inner
from midstride.actors.nets.network import new_activations
from midstride.actors.planning.model import Model
from midstride.runtime.arrays import Array, Arrays

VERTEX = np.dtype(
    [
        ("value", np.float64),  # the mean of the network's value and the returns backed up; exact if solved
        ("reward", np.float64),  # on the edge from its parent
        ("count", np.int32),  # of the terms in that mean
        ("parent", np.int32),
        ("unsolved", np.int32),  # how many of its actions are unsolved; 0 for a terminal state
        ("moved", np.int32),  # where `set_root` put it, or -1
    ]
)
EDGE = np.dtype(
    [("q", np.float64), ("prior", np.float32), ("visits", np.int32), ("child", np.int32), ("solved", np.int32)]
)
HEADER = np.dtype(
    [
        ("model", np.int64),  # the address of its function
        ("repeat", np.int64),  # periods for which an action is kept, and so the length of an edge
        ("discount", np.float64),  # of one period
        ("least", np.int64),  # simulations for each decision; if these two differ, the budget is adaptive
        ("most", np.int64),
        ("size", np.int64),  # vertices in use
        ("done", np.int64),  # simulations since `set_root`
        ("low", np.float64),  # the range of Q, by which it is normalised
        ("high", np.float64),
        ("network_value", np.float64),  # the network's value of the root
    ]
)

DEEPEST = 100
"""Edges below the root. It bounds the time of one simulation."""

_CHANGING_HEADER_FIELDS = ("size", "done", "low", "high", "network_value")


class Tree(NamedTuple):
    """A search tree and its scratch space. Only the first `header["size"]` vertices are in use."""

    header: Array
    """One HEADER."""
    vertices: Array
    """[capacity] of VERTEX."""
    edges: Array
    """[capacity, actions] of EDGE. A `child` of 0 means that the action has not been tried."""
    states: Array
    """[capacity, state size]."""
    path: Array
    """[DEEPEST, 3]: a vertex, the action that PUCT chose, and the action that was followed."""
    exchange: Array
    """The array through which the model is called."""
    layout: Array
    """The network's. Its outputs are a logit for each action, and then the value."""
    activations: Array


def vertex_bytes(state_size: int, actions: int) -> int:
    return VERTEX.itemsize + actions * EDGE.itemsize + 8 * state_size


def new_tree(model: Model, layout: Array, capacity: int, discount: float, repeat: int, least: int, most: int) -> Tree:
    """`capacity` is in vertices, and more than `most`. The model must outlive the tree."""
    header = np.array([(model.address, repeat, discount, least, most, 0, 0, 0, 0, 0)], HEADER)
    edges = np.zeros((capacity, layout["outputs"][-1] - 1), EDGE)
    states = np.zeros((capacity, layout["inputs"][0]))
    path = np.zeros((DEEPEST, 3), np.int64)
    return Tree(
        header, np.zeros(capacity, VERTEX), edges, states, path, model.exchange, layout, new_activations(layout, 1)
    )


def save_tree(tree: Tree) -> Arrays:
    """The part of the tree that is in use, as plain arrays."""
    size = int(tree.header[0]["size"])
    saved = {"states": tree.states[:size]}
    saved |= {f"header.{field}": tree.header[field] for field in _CHANGING_HEADER_FIELDS}
    saved |= {f"vertices.{field}": tree.vertices[field][:size] for field in VERTEX.names or ()}
    saved |= {f"edges.{field}": tree.edges[field][:size] for field in EDGE.names or ()}
    return saved


def restore_tree(tree: Tree, saved: Arrays) -> None:
    """Fill a tree of the same settings with what `save_tree` returned."""
    tree.header["size"] = len(saved["states"])
    for name, view in save_tree(tree).items():
        view[...] = saved[name]


@inner
def clear_vertex(vertices: Array, edges: Array, index: int) -> None:
    vertex = vertices[index]
    vertex["value"] = 0.0
    vertex["reward"] = 0.0
    vertex["count"] = 1
    vertex["unsolved"] = edges.shape[1]
    for action in range(edges.shape[1]):
        edge = edges[index, action]
        edge["q"] = 0.0
        edge["visits"] = 0
        edge["child"] = 0
        edge["solved"] = 0


@inner
def keep_subtree(vertices: Array, edges: Array, states: Array, size: int, root: int) -> int:
    """Move a subtree to the front, and return its size. The root's state is left as it is."""
    kept = 1
    vertices[root]["moved"] = 0
    for index in range(root + 1, size):
        parent = vertices[index]["parent"]
        if parent >= root and vertices[parent]["moved"] >= 0:
            vertices[index]["moved"] = kept
            vertices[index]["parent"] = vertices[parent]["moved"]
            kept += 1
        else:
            vertices[index]["moved"] = -1
    for index in range(root, size):
        place = vertices[index]["moved"]
        if place < 0:
            continue
        vertices[place] = vertices[index]
        for action in range(edges.shape[1]):
            edges[place, action] = edges[index, action]
            edge = edges[place, action]
            if edge["child"]:
                edge["child"] = vertices[edge["child"]]["moved"]
        if place:
            for i in range(states.shape[1]):
                states[place, i] = states[index, i]
    return kept
