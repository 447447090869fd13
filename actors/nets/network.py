"""Multilayer perceptrons: dense ReLU layers with optional layer norm (Ba, Kiros and Hinton 2016), and a linear head.

A network is three plain arrays, so that Python and any `compiled.kernel` can use it, and nothing is allocated:

    layout = mlp(3, (64, 64), 2)                    # one record for each layer; never changes
    parameters = initialise(layout, rng)            # flat float32
    activations = new_activations(layout, rows)     # float32 [rows, columns]: all that a pass computes for each sample

    inputs(layout, activations)[:] = x
    forward(layout, parameters, activations)
    y = outputs(layout, activations)

    deltas, gradient = new_activations(layout, rows), zeros(len(parameters))
    outputs(layout, deltas)[:] = d_loss_by_y
    backward(layout, parameters, activations, deltas, gradient, PARAMETERS | INPUTS)
    d_loss_by_x = inputs(layout, deltas)

`activations[:n]` is a smaller batch. `layout[i:j]` is a network of those layers alone, on the same arrays, and `part`
gives such a network parameters of its own. With `skip` inputs, the caller fills the last columns of each later
layer's `inputs(layout[i:], activations)`. Sizes are not checked in compiled code.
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
        ("reads", np.int64),  # the first column, in the activations, of the inputs
        ("writes", np.int64),  # and of the outputs
        ("normed", np.int64),  # and of the normed sums, then 1 / their deviation and their mean; 0 without layer norm
        ("relu", np.int64),
    ]
)
PARAMETERS, INPUTS = 1, 2
"""What `backward` is to find the gradient of."""
NORM_EPSILON = 1e-5

_ZERO = np.float32(0)
_ONE = np.float32(1)
_NO_FLOOR = np.float32(-np.inf)
_ONES = np.ones(1, np.float32)  # a bias is the weight of an input that is always 1


def mlp(inputs: int, hidden: Sequence[int], outputs: int, *, layer_norm: bool = False, skip: int = 0) -> Array:
    """Lay out a network. Each layer after the first reads the one before, then `skip` more inputs.

    Layer norm comes before each ReLU, and has no gain or shift of its own.
    """
    layers = []
    start = 0
    reads = 0
    for index, (before, width) in enumerate(pairwise([inputs, *hidden, outputs])):
        fan_in = before + skip if index else before
        relu = index < len(hidden)
        stop = start + _whole_lines((fan_in + 1) * width)
        normed = reads + _whole_lines(fan_in) if layer_norm and relu else 0
        writes = normed + _whole_lines(width + 2) if normed else reads + _whole_lines(fan_in)
        layers.append((fan_in, width, start, stop, reads, writes, normed, relu))
        start = stop
        reads = writes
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


def new_activations(layout: Array, rows: int) -> Array:
    """Room for every layer's inputs and outputs, for a batch of this many rows."""
    columns = _whole_lines(int(layout["writes"][-1] + layout["outputs"][-1]))
    return zeros(rows, columns | LINE)  # an odd number of lines, so that rows spread over the cache's sets


def zeros(*shape: int) -> Array:
    """Float32 zeros that start on a cache line. Any C-contiguous array works, but these are faster."""
    spare = np.zeros(math.prod(shape) + LINE, np.float32)
    first = -spare.ctypes.data // spare.itemsize % LINE
    return spare[first : first + math.prod(shape)].reshape(shape)


def _whole_lines(floats: int) -> int:
    """Round up to whole cache lines."""
    return (floats + LINE - 1) // LINE * LINE


@kernel
def inputs(layout: Array, activations: Array) -> Array:
    """A view of the first layer's inputs, [rows, inputs]. It can be kept."""
    return activations[:, layout[0]["reads"] : layout[0]["reads"] + layout[0]["inputs"]]


@kernel
def outputs(layout: Array, activations: Array) -> Array:
    """A view of the last layer's outputs, [rows, outputs]. It can be kept."""
    return activations[:, layout[-1]["writes"] : layout[-1]["writes"] + layout[-1]["outputs"]]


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
def forward(layout: Array, parameters: Array, activations: Array) -> None:
    """Compute the outputs of each layer from its inputs, for every row of the activations."""
    rows, stride = activations.shape
    for index in range(len(layout)):
        layer = layout[index]
        k, n, normed = layer["inputs"], layer["outputs"], layer["normed"]
        weights = at(parameters, layer["start"])
        x = at(activations, layer["reads"])
        y = at(activations, layer["writes"])
        sums = at(activations, normed) if normed else y
        floor = _ZERO if layer["relu"] and not normed else _NO_FLOOR
        matmul(rows, n, k, x, stride, 1, weights, n, sums, stride, at(weights, k * n), True, floor)
        if normed:
            _norm(rows, n, stride, sums, y)


@kernel
def backward(layout: Array, parameters: Array, activations: Array, deltas: Array, gradient: Array, wanted: int) -> None:
    """After `forward`, carry a loss's derivatives from `outputs(layout, deltas)` back through the layers.

    With PARAMETERS in `wanted`, `gradient` is set to the sum over the rows; without, it is overwritten. With
    INPUTS, `inputs(layout, deltas)` is set. `deltas` is shaped as `activations`, and is overwritten.
    """
    rows, stride = activations.shape
    for index in range(len(layout) - 1, -1, -1):
        layer = layout[index]
        k, n = layer["inputs"], layer["outputs"]
        dy = at(deltas, layer["writes"])
        dw = at(gradient, layer["start"])
        if layer["normed"]:
            _norm_backward(rows, n, stride, at(activations, layer["normed"]), dy)
        elif layer["relu"]:
            _relu_backward(rows, n, stride, at(activations, layer["writes"]), dy)
        if index or wanted & INPUTS:
            transpose(k, n, at(parameters, layer["start"]), dw)  # borrowed until the gradient is written
            matmul(rows, k, n, dy, stride, 1, dw, k, at(deltas, layer["reads"]), stride, dw, False, _NO_FLOOR)
        if wanted & PARAMETERS:
            matmul(k, n, rows, at(activations, layer["reads"]), 1, stride, dy, stride, dw, n, dw, False, _NO_FLOOR)
            matmul(1, n, rows, at(_ONES, 0), 0, 0, dy, stride, at(dw, k * n), n, dw, False, _NO_FLOOR)


@inner
def _norm(rows: int, n: int, stride: int, sums: Pointer, relus: Pointer) -> None:
    """Layer norm of `n` sums in each row, in place, and its ReLU. 1 / σ and the mean are stored after the sums."""
    share = _ONE / np.float32(n)
    # Two sweeps, so that the processor overlaps the rows' square roots instead of waiting for each.
    for row in range(rows):
        z = at(sums, row * stride)
        origin = z[0]  # the others are measured from it, so that little cancels
        total = _ZERO
        squares = _ZERO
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
    """Carry `deltas` back through the ReLU and the layer norm, in place. The mask is a product, which vectorises."""
    share = _ONE / np.float32(n)
    for row in range(rows):
        z, d = at(normed, row * stride), at(deltas, row * stride)
        mean = along = _ZERO
        for j in range(n):
            passed = d[j] * np.float32(z[j] > 0)
            mean += passed
            along += passed * z[j]
        mean = mean * share
        along = along * share
        scale = z[n]
        for j in range(n):
            d[j] = scale * (d[j] * np.float32(z[j] > 0) - mean - z[j] * along)


@inner
def _relu_backward(rows: int, n: int, stride: int, relus: Pointer, deltas: Pointer) -> None:
    for row in range(rows):
        y, d = at(relus, row * stride), at(deltas, row * stride)
        for j in range(n):
            d[j] *= np.float32(y[j] > 0)
