"""The computation of a pipelined network: one layer at a time, then a draw from the head's output."""

from typing import Protocol

import numpy as np
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import forward, forward_s, new_tape, part
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy
from midstride.runtime.arrays import Array, Weights
from midstride.runtime.experience import Choice

NOTHING = np.zeros(0, np.float32)
_NO_NORMALISER = np.zeros((3, 0), np.float32)


class Drawing(Protocol):
    """A policy whose network can run elsewhere."""

    def begin_episode(self) -> None: ...

    def draw(self, weights: Weights, head: Array, rng: Generator) -> Choice:
        """Choose from the network's output."""
        ...


class Layer:
    def __init__(self, pipeline: Pipeline, number: int) -> None:
        self._layout, _ = part(pipeline.layout, number - 1, number)
        self._tape, self._width = new_tape(self._layout, 1), int(self._layout["outputs"][0])
        self.compute_s = 2e-6 + forward_s(self._layout)
        """A fixed model, for the virtual clock."""
        self._pipeline, self._number = pipeline, number

    def made_up(self) -> tuple[Weights, Array, Array]:
        """Arguments of the right sizes, for loading the kernel and for timing."""
        size = int(self._pipeline.layout["inputs"][0]) * self._pipeline.reads_state(self._number)
        share = {"layer": np.ones(self._layout["stop"][0], np.float32), "normaliser": np.ones((3, size), np.float32)}
        return share, np.ones(self._layout["inputs"][0] - size, np.float32), np.ones(size, np.float32)

    def __call__(self, share: Weights, before: Array, state: Array) -> Array:
        """A new array, from the last layer's output and an unnormalised state. Either may be `NOTHING`."""
        output, normaliser = np.empty(self._width, np.float32), share.get("normaliser", _NO_NORMALISER)
        _compute(self._layout, share["layer"], normaliser, self._tape, before, state, output)
        return output


class PipelinePolicy(Policy):
    """The actor only calls `draw`. `choose` is the whole pipeline at rest on one state, for trials outside a run."""

    def __init__(self, pipeline: Pipeline, drawing: Drawing) -> None:
        self.begin_episode, self.draw = drawing.begin_episode, drawing.draw
        self._pipeline = pipeline
        self._layers = [Layer(pipeline, number + 1) for number in range(pipeline.depth)]

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        value, seen = NOTHING, []
        for number, layer in enumerate(self._layers, 1):
            seen.append(state if self._pipeline.reads_state(number) else NOTHING)
            value = layer(self._pipeline.share(weights, number), value, seen[-1])
        return self.draw(weights, value, rng)._replace(extras=np.concatenate(seen))


@kernel
def _compute(
    layout: Array, parameters: Array, normaliser: Array, tape: Array, before: Array, state: Array, output: Array
) -> None:
    reads, writes = layout[0]["reads"], layout[0]["writes"]
    for i in range(len(before)):
        tape[0, reads + i] = before[i]
    normalise(normaliser, at(state, 0), at(tape, reads + len(before)))
    forward(layout, parameters, tape)
    for i in range(len(output)):
        output[i] = tape[0, writes + i]
