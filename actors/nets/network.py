"""The one network: dense ReLU layers with optional layer norm, a linear head, one forward and one backward pass.

A network is three plain arrays, so that Python and any `compiled.kernel` can use it, and nothing is allocated:

    layout = mlp(3, (64, 64), 2)            # one record for each layer; never changes
    parameters = initialise(layout, rng)    # flat float32
    tape = new_tape(layout, rows)           # float32 [rows, columns]: all that a pass computes, a row for each sample

    inputs(layout, tape)[:] = x
    forward(layout, parameters, tape)
    y = outputs(layout, tape)

    deltas, gradient = new_tape(layout, rows), zeros(len(parameters))
    outputs(layout, deltas)[:] = d_loss_by_y
    backward(layout, parameters, tape, deltas, gradient, PARAMETERS | INPUTS)
    d_loss_by_x = inputs(layout, deltas)

`tape[:n]` is a smaller batch. `layout[i:j]` is a network of those layers alone, on the same parameters and tapes;
`part` cuts it loose from the other layers' parameters. With `skip` inputs, the caller fills the last columns of each
later layer's `inputs(layout[i:], tape)`, with values of any age. Sizes are not checked in compiled code.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.compiled import inner, kernel
from midstride.actors.nets.matmul import matmul, transpose
from midstride.actors.nets.simd import LINE, Pointer, at
from midstride.runtime.arrays import Array

LAYER = np.dtype(
    [
        ("inputs", np.int64),
        ("outputs", np.int64),
        ("start", np.int64),  # parameters[start:stop] are weights [inputs, outputs], then biases, then padding
        ("stop", np.int64),
        ("reads", np.int64),  # the tape's first column of the inputs
        ("writes", np.int64),  # and of the outputs
        ("normed", np.int64),  # and of the normed sums, then 1 / their deviation and their mean; 0 without layer norm
        ("relu", np.int64),
    ]
)
PARAMETERS, INPUTS = 1, 2
"""What `backward` is to find the gradient of."""
NORM_EPSILON = 1e-5

_ZERO, _ONE, _NO_FLOOR = np.float32(0), np.float32(1), np.float32(-np.inf)
_ONES = np.ones(1, np.float32)  # a bias is the weight of an input that is always 1


def mlp(inputs: int, hidden: Sequence[int], outputs: int, *, layer_norm: bool = False, skip: int = 0) -> Array:
    """Lay out a network. Each layer after the first reads the one before, then `skip` more inputs.

    Layer norm comes before each ReLU, and has no gain or shift of its own.
    """
    layers, start, reads = [], 0, 0
    for index, (before, width) in enumerate(pairwise([inputs, *hidden, outputs])):
        fan_in, relu = before + (skip if index else 0), index < len(hidden)
        stop = start + _whole_lines((fan_in + 1) * width)
        normed = reads + _whole_lines(fan_in) if layer_norm and relu else 0
        writes = normed + _whole_lines(width + 2) if normed else reads + _whole_lines(fan_in)
        layers.append((fan_in, width, start, stop, reads, writes, normed, relu))
        start, reads = stop, writes
    return np.array(layers, LAYER)


def part(layout: Array, first: int, stop: int) -> tuple[Array, slice]:
    """Layers `first` to `stop` - 1 as a network of their own, and the slice of the parameters that it takes."""
    layers = layout[first:stop].copy()
    span = slice(int(layers["start"][0]), int(layers["stop"][-1]))
    layers["start"] -= span.start
    layers["stop"] -= span.start
    return layers, span


def size(layout: Array) -> int:
    """The length of the parameters, which is about the multiplications in one row's forward pass."""
    return int(layout["stop"][-1])


def forward_s(layout: Array, rows: int = 1) -> float:
    """A fixed model of the time of `forward`, for the virtual clock. A backward pass takes about twice as long."""
    columns = int(layout["outputs"].sum() + 5 * layout["outputs"][layout["normed"] > 0].sum())
    return size(layout) * (3e-11 + rows * 7.5e-12) + rows * columns * 4e-11


def initialise(layout: Array, rng: Generator, head_gain: float = 1.0) -> Array:
    """Draw parameters uniformly within ±1/√inputs, and those of the head within `head_gain` times that."""
    parameters = zeros(size(layout))
    for layer in layout:
        bound = (1.0 if layer["relu"] else head_gain) / math.sqrt(layer["inputs"])
        count = (layer["inputs"] + 1) * layer["outputs"]
        parameters[layer["start"] :][:count] = rng.uniform(-bound, bound, count)
    return parameters


def new_tape(layout: Array, rows: int) -> Array:
    columns = _whole_lines(int(layout["writes"][-1] + layout["outputs"][-1]))
    return zeros(rows, columns | LINE)  # an odd number of lines, so that rows spread over the cache's sets


def zeros(*shape: int) -> Array:
    """Float32 zeros that start on a cache line. Any C-contiguous array works, but these are faster."""
    spare = np.zeros(math.prod(shape) + LINE, np.float32)
    return spare[-spare.ctypes.data // 4 % LINE :][: math.prod(shape)].reshape(shape)


def _whole_lines(floats: int) -> int:
    return -(-floats // LINE) * LINE


@kernel
def inputs(layout: Array, tape: Array) -> Array:
    """A view of the first layer's inputs, [rows, inputs]. It can be kept."""
    return tape[:, layout[0]["reads"] : layout[0]["reads"] + layout[0]["inputs"]]


@kernel
def outputs(layout: Array, tape: Array) -> Array:
    """A view of the last layer's outputs, [rows, outputs]. It can be kept."""
    return tape[:, layout[-1]["writes"] : layout[-1]["writes"] + layout[-1]["outputs"]]


@kernel
def last_inputs(layout: Array, count: int) -> Array:
    """A layout with which `backward` finds the gradient of the last `count` inputs alone. It serves nothing else."""
    layers = layout.copy()
    first = layers[0]
    first["start"] += (first["inputs"] - count) * first["outputs"]
    first["reads"] += first["inputs"] - count
    first["inputs"] = count
    return layers


@kernel
def forward(layout: Array, parameters: Array, tape: Array) -> None:
    """Compute the outputs of each layer from its inputs, for every row of the tape."""
    rows, stride = tape.shape
    for index in range(len(layout)):
        layer = layout[index]
        k, n, normed = layer["inputs"], layer["outputs"], layer["normed"]
        weights, x, y = at(parameters, layer["start"]), at(tape, layer["reads"]), at(tape, layer["writes"])
        sums = at(tape, normed) if normed else y
        floor = _ZERO if layer["relu"] and not normed else _NO_FLOOR
        matmul(rows, n, k, x, stride, 1, weights, n, sums, stride, at(weights, k * n), True, floor)
        if normed:
            _norm(rows, n, stride, sums, y)


@kernel
def backward(layout: Array, parameters: Array, tape: Array, deltas: Array, gradient: Array, wanted: int) -> None:
    """After `forward`, carry a loss's derivatives from `outputs(layout, deltas)` back through the layers.

    With PARAMETERS in `wanted`, `gradient` is set to the sum over the rows; without, it is spoilt. With INPUTS,
    `inputs(layout, deltas)` is set. `deltas` has the tape's shape, and its other columns are spoilt.
    """
    rows, stride = tape.shape
    for index in range(len(layout) - 1, -1, -1):
        layer = layout[index]
        k, n = layer["inputs"], layer["outputs"]
        dy, dw = at(deltas, layer["writes"]), at(gradient, layer["start"])
        if layer["normed"]:
            _norm_backward(rows, n, stride, at(tape, layer["normed"]), dy)
        elif layer["relu"]:
            _relu_backward(rows, n, stride, at(tape, layer["writes"]), dy)
        if index or wanted & INPUTS:
            transpose(k, n, at(parameters, layer["start"]), dw)  # borrowed until the gradient is written
            matmul(rows, k, n, dy, stride, 1, dw, k, at(deltas, layer["reads"]), stride, dw, False, _NO_FLOOR)
        if wanted & PARAMETERS:
            matmul(k, n, rows, at(tape, layer["reads"]), 1, stride, dy, stride, dw, n, dw, False, _NO_FLOOR)
            matmul(1, n, rows, at(_ONES, 0), 0, 0, dy, stride, at(dw, k * n), n, dw, False, _NO_FLOOR)


@inner
def _norm(rows: int, n: int, stride: int, sums: Pointer, relus: Pointer) -> None:
    share = _ONE / np.float32(n)
    # Two sweeps, so that the processor overlaps the rows' square roots instead of waiting for each.
    for row in range(rows):
        z = at(sums, row * stride)
        origin, total, squares = z[0], _ZERO, _ZERO  # measured from one of the values, so that little cancels
        for j in range(n):
            total += z[j] - origin
            squares += (z[j] - origin) * (z[j] - origin)
        z[n] = _ONE / np.sqrt(abs(squares - total * total * share) * share + np.float32(NORM_EPSILON))
        z[n + 1] = origin + total * share
    for row in range(rows):
        z, y = at(sums, row * stride), at(relus, row * stride)
        scale, mean = z[n], z[n + 1]
        for j in range(n):
            z[j] = normed = (z[j] - mean) * scale
            y[j] = _ZERO if normed < 0 else normed


@inner
def _norm_backward(rows: int, n: int, stride: int, normed: Pointer, deltas: Pointer) -> None:
    share = _ONE / np.float32(n)
    for row in range(rows):
        z, d = at(normed, row * stride), at(deltas, row * stride)
        mean = along = _ZERO
        for j in range(n):
            passed = d[j] * np.float32(z[j] > 0)
            mean += passed
            along += passed * z[j]
        mean, along, scale = mean * share, along * share, z[n]
        for j in range(n):
            d[j] = scale * (d[j] * np.float32(z[j] > 0) - mean - z[j] * along)


@inner
def _relu_backward(rows: int, n: int, stride: int, relus: Pointer, deltas: Pointer) -> None:
    for row in range(rows):
        y, d = at(relus, row * stride), at(deltas, row * stride)
        for j in range(n):
            d[j] *= np.float32(y[j] > 0)
