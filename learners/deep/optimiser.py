"""A network in training: its buffers, Adam, and a target network that trails it."""

import math
from typing import NamedTuple

import numpy as np

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import new_tape, zeros
from midstride.runtime.arrays import Array, Arrays

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
_TINY = np.float32(1e-30)  # moments are kept from decaying into denormal floats, which are slow


class TrainableNetwork(NamedTuple):
    """All that training one network takes. Kernels accept it whole."""

    layout: Array
    parameters: Array
    target: Array
    moments: Array
    gradient: Array
    tape: Array
    deltas: Array


def trainee(layout: Array, initial: Array, rows: int) -> TrainableNetwork:
    parameters, target, gradient = (zeros(len(initial)) for _ in range(3))
    parameters[:] = target[:] = initial
    moments = zeros(2, len(initial))
    return TrainableNetwork(
        layout, parameters, target, moments, gradient, new_tape(layout, rows), new_tape(layout, rows)
    )


def lasting(name: str, network: TrainableNetwork) -> Arrays:
    """The arrays themselves that a checkpoint must hold."""
    return {name: network.parameters, f"{name}_target": network.target, f"{name}_moments": network.moments}


@kernel
def adam(parameters: Array, gradient: Array, moments: Array, step_size: float, number: int) -> None:
    """Take step `number`, counted from 1, down the gradient. `moments` is [2, parameters] and starts at zero."""
    correction = math.sqrt(1 - BETA_2 ** float(number))
    rate, epsilon = np.float32(step_size * correction / (1 - BETA_1 ** float(number))), np.float32(EPSILON * correction)
    for i in range(len(parameters)):
        slope = gradient[i]
        first = np.float32(BETA_1) * moments[0, i] + np.float32(1 - BETA_1) * slope
        second = np.float32(BETA_2) * moments[1, i] + np.float32(1 - BETA_2) * slope * slope
        moments[0, i] = np.float32(0) if abs(first) < _TINY else first
        moments[1, i] = _TINY if second < _TINY else second
        parameters[i] -= rate * first / (np.sqrt(second) + epsilon)


@kernel
def trail(target: Array, parameters: Array, rate: float) -> None:
    """Move the target this share of the way to the parameters."""
    for i in range(len(target)):
        target[i] += np.float32(rate) * (parameters[i] - target[i])
