"""Builds an ONNX graph, one operator at a time."""

from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from midstride.runtime.errors import BadInput

try:
    from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
except ImportError:
    raise BadInput("Exporting to ONNX needs the onnx package. Run `pip install 'midstride[onnx]'`.") from None

_OPSET = 17  # the first with LayerNormalization; onnxruntime has had it since 1.13
_IR_VERSION = 8  # of the same age. By default it would be the newest, which older runtimes refuse

Tensor = str
"""The name of a value in the graph."""


class Graph:
    """Inputs and outputs have a first axis of any length, the batch. Their shapes are given without it."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._numbers = count()

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> Tensor:
        self._inputs.append(helper.make_tensor_value_info(name, _onnx_type(dtype), ["batch", *shape]))
        return name

    def output(self, name: str, value: Tensor, dtype: DTypeLike, shape: Sequence[int]) -> None:
        """Gives `value` this type and shape."""
        if any(given.name == name for given in self._inputs):
            raise BadInput(f"The observation has a key {name!r}, which is the name of the model's output. Rename it.")
        shaped = self.reshape(self.cast(value, dtype), shape)
        self._nodes.append(helper.make_node("Identity", [shaped], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _onnx_type(dtype), ["batch", *shape]))

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        name = f"/constant_{next(self._numbers)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def apply(self, operator: str, *inputs: Tensor, **attributes: float) -> Tensor:
        name = f"/{operator}_{next(self._numbers)}"
        node = helper.make_node(operator, inputs, [name])
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self._nodes.append(node)
        return name

    def cast(self, value: Tensor, dtype: DTypeLike) -> Tensor:
        return self.apply("Cast", value, to=_onnx_type(dtype))

    def reshape(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        return self.apply("Reshape", value, self.constant([-1, *shape], np.int64))

    def clip(self, value: Tensor, low: ArrayLike, high: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
        """Unlike ONNX's Clip, it takes a bound for each column."""
        return self.apply("Min", self.apply("Max", value, self.constant(low, dtype)), self.constant(high, dtype))

    def serialise(self, metadata: Mapping[str, str]) -> bytes:
        graph = helper.make_graph(self._nodes, "policy", self._inputs, self._outputs, self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="midstride")
        helper.set_model_props(model, dict(metadata))
        serialised: bytes = model.SerializeToString()
        return serialised


def _onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
