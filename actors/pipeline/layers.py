"""The computation of a pipelined network: one layer at a time, then a draw from the head's output."""

from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import forward, forward_s, new_activations, part
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy, complete_policy
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Choice

NOTHING = np.zeros(0, np.float32)
"""Stands for an input that a layer does not have."""
_NO_NORMALISER = np.zeros((3, 0), np.float32)


class Drawing(Policy, Protocol):
    """A policy that can also choose from the output of a network that ran elsewhere."""

    def draw(self, weights: Weights, head: Array, rng: Generator) -> Choice:
        """Choose an action, given the last layer's output."""
        ...


class Layer:
    """Computes one layer of a pipeline. Layers are numbered from 1."""

    def __init__(self, pipeline: Pipeline, number: int) -> None:
        self._layout, _ = part(pipeline.layout, number - 1, number)
        self._activations = new_activations(self._layout, 1)
        self._width = int(self._layout["outputs"][0])
        self._state_size = int(pipeline.layout["inputs"][0]) if pipeline.reads_state(number) else 0
        self.compute_s = 2e-6 + forward_s(self._layout)
        """The time that the virtual clock charges for one call."""

    def made_up(self) -> tuple[Weights, Array, Array]:
        """Arguments of the right sizes, for loading the kernel and for timing."""
        share = {
            "layer": np.ones(self._layout["stop"][0], np.float32),
            "normaliser": np.ones((3, self._state_size), np.float32),
        }
        before = np.ones(self._layout["inputs"][0] - self._state_size, np.float32)
        return share, before, np.ones(self._state_size, np.float32)

    def __call__(self, share: Weights, before: Array, state: Array) -> Array:
        """The layer's output, as a new array.

        Args:
            share: this layer's weights, from `Pipeline.share`.
            before: the previous layer's output, or `NOTHING` for the first layer.
            state: unnormalised, or `NOTHING` for a layer that reads no state.
        """
        output = np.empty(self._width, np.float32)
        normaliser = share.get("normaliser", _NO_NORMALISER)
        _compute(self._layout, share["layer"], normaliser, self._activations, before, state, output)
        return output


class PipelinePolicy(Policy):
    """A pipelined agent's policy. In a run, the stages compute the layers, and the actor calls only `draw`."""

    def __init__(self, pipeline: Pipeline, drawing: Drawing) -> None:
        self.draw = drawing.draw
        self._drawing = complete_policy(drawing)
        self._pipeline = pipeline

    def begin_episode(self) -> None:
        self._drawing.begin_episode()

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        """Run every layer on the same state, for a dry run. `extras` are the states that the layers read, joined."""
        output = NOTHING
        states_read = []
        for number, layer in enumerate(self._layers, 1):
            read = state if self._pipeline.reads_state(number) else NOTHING
            output = layer(self._pipeline.share(weights, number), output, read)
            states_read.append(read)
        return self.draw(weights, output, rng)._replace(extras=np.concatenate(states_read))

    def on_weights(self, weights: Weights) -> None:
        self._drawing.on_weights(weights)

    def save(self) -> Arrays | None:
        return self._drawing.save()

    def restore(self, saved: Arrays) -> None:
        self._drawing.restore(saved)

    @cached_property
    def _layers(self) -> list[Layer]:
        return [Layer(self._pipeline, number + 1) for number in range(self._pipeline.depth)]


@kernel
def _compute(
    layout: Array, parameters: Array, normaliser: Array, activations: Array, before: Array, state: Array, output: Array
) -> None:
    reads, writes = layout[0]["reads"], layout[0]["writes"]
    for i in range(len(before)):
        activations[0, reads + i] = before[i]
    normalise(normaliser, at(state, 0), at(activations, reads + len(before)))
    forward(layout, parameters, activations)
    for i in range(len(output)):
        output[i] = activations[0, writes + i]
