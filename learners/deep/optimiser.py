"""A network in training: its buffers, Adam, and a target network that trails it."""

import math
from typing import NamedTuple

import numpy as np

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import new_activations, zeros
from midstride.runtime.arrays import Array, Arrays

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
_TINY = np.float32(1e-30)  # moments are kept from decaying into denormal floats, which are slow


class TrainableNetwork(NamedTuple):
    """All the arrays that training one network takes. Kernels accept it whole. See `actors.nets.network`."""

    layout: Array
    parameters: Array
    target: Array
    """The target network's parameters."""
    moments: Array
    """Adam's, [2, parameters]."""
    gradient: Array
    activations: Array
    deltas: Array
    """The loss's derivatives by the activations."""


def trainable(layout: Array, initial: Array, rows: int) -> TrainableNetwork:
    """A network that starts from the parameters `initial`, and trains on batches of `rows` samples."""
    parameters, target, gradient = (zeros(len(initial)) for _ in range(3))
    parameters[:] = target[:] = initial
    moments = zeros(2, len(initial))
    return TrainableNetwork(
        layout, parameters, target, moments, gradient, new_activations(layout, rows), new_activations(layout, rows)
    )


def checkpoint_arrays(name: str, network: TrainableNetwork) -> Arrays:
    """The arrays, not copies, that a checkpoint must hold."""
    return {name: network.parameters, f"{name}_target": network.target, f"{name}_moments": network.moments}


@kernel
def adam(parameters: Array, gradient: Array, moments: Array, step_size: float, number: int) -> None:
    """One step of Adam (Kingma and Ba 2015), in place.

    Args:
        parameters, gradient: [parameters].
        moments: [2, parameters], the running means of the gradient and of its square. They start at zero.
        number: of this step, counted from 1.
    """
    correction = math.sqrt(1 - BETA_2 ** float(number))
    rate = np.float32(step_size * correction / (1 - BETA_1 ** float(number)))
    epsilon = np.float32(EPSILON * correction)
    for i in range(len(parameters)):
        slope = gradient[i]
        first = np.float32(BETA_1) * moments[0, i] + np.float32(1 - BETA_1) * slope
        second = np.float32(BETA_2) * moments[1, i] + np.float32(1 - BETA_2) * slope * slope
        moments[0, i] = np.float32(0) if abs(first) < _TINY else first
        moments[1, i] = _TINY if second < _TINY else second
        parameters[i] -= rate * first / (np.sqrt(second) + epsilon)


@kernel
def polyak_update(target: Array, parameters: Array, rate: float) -> None:
    """Move `target` the share `rate` of the way to `parameters` (Lillicrap et al. 2016). Both are [parameters]."""
    for i in range(len(target)):
        target[i] += np.float32(rate) * (parameters[i] - target[i])
