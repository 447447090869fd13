"""A policy's arithmetic as ONNX operators: flatten, normalise, the network, and the action in the device's form.

Each array of the observation is an input, named as in `named_arrays`. The output is "action", or "action.KEY" for each
part of a Dict or Tuple. An observation that cannot be used gives the safe action.
"""

from collections.abc import Iterator
from math import prod

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple, flatten_space

from midstride.actors.nets.network import NORM_EPSILON, mlp
from midstride.actors.perception.discrete import discrete_ranges
from midstride.actors.perception.no_echo import NoEcho
from midstride.commands.onnx_export.graph import Graph, Tensor
from midstride.commands.onnx_export.refusals import exportable_agent
from midstride.devices.device import AnySpace, Device
from midstride.devices.spaces import Actions
from midstride.running.setup import Setup
from midstride.runtime.arrays import Array, Weights
from midstride.runtime.readings import SOLE_NAME, named_arrays

_OUTPUT = "action"
_UNBOUNDED = 1e30


def onnx_model(setup: Setup, device: Device, weights: Weights, weights_sha256: str) -> bytes:
    """The file's contents. Raises BadInput for a policy that a model cannot hold."""
    agent = exportable_agent(setup, device.action_space)
    problem = setup.problem
    actions = Actions.of(device, setup.experiment.world.safe_action)
    graph = Graph()
    state, faults = _state(graph, setup.observation_space)
    state = _fill_infinities(graph, state, setup)
    faults.append(graph.apply("Or", graph.apply("IsNaN", state), graph.apply("IsInf", state)))
    state = _normalise(graph, state, weights["normaliser"])
    if isinstance(problem.action_space, Box):
        assert isinstance(device.action_space, Box)
        layout = mlp(problem.state_size, agent.hidden, 2 * len(problem.action_space.low))
        head = _forward(graph, layout, weights["actor"], state)
        action = _mean_action(graph, head, problem.action_space)
        _output_box(graph, action, _usable(graph, faults, head), device.action_space, actions)
    else:
        choices = int(problem.action_space.n)
        layout = mlp(problem.state_size, agent.hidden, choices, layer_norm=agent.layer_norm)
        head = _forward(graph, layout, weights["values"], state)
        best = graph.apply("ArgMax", head, axis=1)
        _output_choice(graph, best, _usable(graph, faults, head), choices, device.action_space, actions)
    return graph.serialise({"period_s": str(problem.period_s), "weights_sha256": weights_sha256})


def _leaves(space: AnySpace, path: str = "") -> Iterator[tuple[str, AnySpace]]:
    """The spaces of single arrays within a space, in its order, with their names."""
    if not isinstance(space, Dict | Tuple):
        yield path or SOLE_NAME, space
        return
    for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
        yield from _leaves(part, f"{path}.{key}" if path else str(key))


def _state(graph: Graph, observations: AnySpace) -> tuple[Tensor, list[Tensor]]:
    """The flat state, as Gymnasium's `flatten` gives it, and flags for values outside their discrete space."""
    parts, faults = [], []
    for name, space in _leaves(observations):
        shape = space.shape or ()
        if not prod(shape):
            continue
        given = graph.reshape(graph.cast(graph.input(name, np.dtype(space.dtype), shape), np.float32), [prod(shape)])
        if isinstance(space, Box | MultiBinary):
            parts.append(given)
            continue
        ranges = discrete_ranges(space) or []
        columns = [column for column, (_, size) in enumerate(ranges) for _ in range(size)]
        members = [member for first, size in ranges for member in range(first, first + size)]
        repeated = graph.apply("Gather", given, graph.constant(columns, np.int64), axis=1)
        one_hot = graph.cast(graph.apply("Equal", repeated, graph.constant(members)), np.float32)
        parts.append(one_hot)
        found = graph.apply("ReduceSum", one_hot, graph.constant([1], np.int64))
        faults.append(graph.apply("Less", found, graph.constant(len(ranges))))
    return graph.apply("Concat", *parts, axis=1), faults


def _fill_infinities(graph: Graph, state: Tensor, setup: Setup) -> Tensor:
    """As `NoEcho` does for a sensor with a declared bound. For the others it needs earlier readings, so they stay."""
    box, given, size = flatten_space(setup.observation_space), setup.experiment.perception, setup.problem.state_size
    assert isinstance(box, Box)
    low, high = np.array(given.low or box.low, float), np.array(given.high or box.high, float)
    for infinity, bound in ((-np.inf, low), (np.inf, high)):
        filled = NoEcho(size, lambda: (low, high)).fill(np.full(size, infinity, np.float32))
        if filled is not None and len(bound) == size:
            stand_ins = graph.constant(np.where(np.abs(bound) < _UNBOUNDED, filled, infinity))
            state = graph.apply("Where", graph.apply("Equal", state, graph.constant(infinity)), stand_ins, state)
    return state


def _usable(graph: Graph, faults: list[Tensor], head: Tensor) -> Tensor:
    """[batch, 1]: whether a row has no fault, and the network's output for it is a number."""
    flags = graph.cast(graph.apply("Concat", *faults, graph.apply("IsNaN", head), axis=1), np.float32)
    return graph.apply("Equal", graph.apply("ReduceSum", flags, graph.constant([1], np.int64)), graph.constant(0))


def _normalise(graph: Graph, state: Tensor, normaliser: Array) -> Tensor:
    mean, scale, limit = normaliser
    centred = graph.apply("Sub", state, graph.constant(mean))
    return graph.clip(graph.apply("Mul", centred, graph.constant(scale)), -limit, limit)


def _forward(graph: Graph, layout: Array, parameters: Array, values: Tensor) -> Tensor:
    for layer in layout:
        inputs, outputs = int(layer["inputs"]), int(layer["outputs"])
        rows = parameters[layer["start"] :][: (inputs + 1) * outputs].reshape(inputs + 1, outputs)
        values = graph.apply("Gemm", values, graph.constant(rows[:-1]), graph.constant(rows[-1]))
        if layer["normed"]:
            values = graph.apply("LayerNormalization", values, graph.constant(np.ones(outputs)), epsilon=NORM_EPSILON)
        if layer["relu"]:
            values = graph.apply("Relu", values)
    return values


def _mean_action(graph: Graph, head: Tensor, trained_on: Box) -> Tensor:
    """SAC's greedy action. The head holds the means, then the spreads."""
    low, high = trained_on.low.astype(float), trained_on.high.astype(float)
    means = graph.apply("Gather", head, graph.constant(range(len(low)), np.int64), axis=1)
    scaled = graph.apply("Mul", graph.apply("Tanh", means), graph.constant((high - low) / 2))
    return graph.clip(graph.apply("Add", scaled, graph.constant((high + low) / 2)), low, high)


def _output_box(graph: Graph, action: Tensor, usable: Tensor, space: Box, actions: Actions) -> None:
    action = graph.apply("Where", usable, action, graph.constant(actions.safe))
    if not np.issubdtype(space.dtype, np.floating):
        action = graph.apply("Round", action)
    exact = np.float32 if space.dtype == np.float32 else np.float64  # so that the limits are the device's own
    clipped = graph.clip(graph.cast(action, exact), space.low.ravel(), space.high.ravel(), exact)
    graph.output(_OUTPUT, clipped, space.dtype, space.shape)


def _output_choice(graph: Graph, best: Tensor, usable: Tensor, choices: int, space: AnySpace, actions: Actions) -> None:
    """Looks the device's action up in a table that has a row for each of the agent's choices."""
    choice = graph.apply("Where", usable, best, graph.constant(actions.safe, np.int64))
    rows = [named_arrays(actions.for_device(index), _OUTPUT) for index in range(choices)]
    for name, part in _leaves(space, _OUTPUT):
        dtype = np.dtype(part.dtype)
        table = graph.constant([row[name] for row in rows], dtype)
        graph.output(name, graph.apply("Gather", table, choice), dtype, part.shape or ())
