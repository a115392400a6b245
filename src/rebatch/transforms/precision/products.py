"""Read a MatMul, a Gemm or a Conv as the product of an input with a matrix of weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.shapes import dims_of
from rebatch.runtime.arrays import Array
from rebatch.transforms.matching import producer


@dataclass(frozen=True)
class Product:
    node: ir.Node
    operand: int  # the position of the input that is not the weights
    weights: Array  # [inputs, outputs], or for a convolution as the node has them

    @property
    def x(self) -> ir.Value:
        value = self.node.inputs[self.operand]
        assert value is not None
        return value

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def summed(self) -> int:
        """How many products are summed for each result."""
        return self.weights[0].size if self.is_convolution else len(self.weights)

    @property
    def transposes_input(self) -> bool:
        """Whether the input's last two axes must be swapped to bring the summed axis last."""
        flag = queries.attribute(self.node, ("transA", "transB")[self.operand], 0)
        return bool(flag) != self.transposes_output

    @property
    def transposes_output(self) -> bool:
        """With the weights on the left, W @ x is the transpose of x.T @ W.T."""
        return self.operand == 1 and len(dims_of(self.x) or ()) > 1

    def matrix(self) -> Array:
        """The weights as [inputs, outputs]. A convolution's inputs go by position, then channel."""
        if self.is_convolution:
            return np.moveaxis(self.weights, 1, -1).reshape(len(self.weights), -1).T
        alpha = queries.attribute(self.node, "alpha", 1.0)
        return self.weights if alpha == 1 else self.weights * np.float32(alpha)

    def vectors(self, inputs: Array) -> Array:
        """Recorded values of the input as [count, inputs], or for a convolution as its pixels."""
        if self.is_convolution:
            inputs = np.moveaxis(inputs, 1 - self.weights.ndim, -1)
        elif self.transposes_input:
            inputs = np.swapaxes(inputs, -1, -2)
        return inputs.reshape(-1, inputs.shape[-1])


def product_of(node: ir.Node) -> Product | None:
    """None unless the node multiplies a computed float32 input by weights that are stored."""
    if node.domain or node.op_type not in ("MatMul", "Gemm", "Conv"):
        return None
    first, second = (stored(value) for value in node.inputs[:2])
    if first is not None and second is not None:
        return None
    operand, weights = (0, second) if first is None else (1, first)
    if weights is None or weights.dtype != np.float32 or not weights.size:
        return None
    if node.op_type == "Conv":
        return Product(node, 0, weights) if operand == 0 else None
    if weights.ndim != 2 or (operand == 1 and dims_of(node.inputs[1]) is None):
        return None
    flag = queries.attribute(node, ("transB", "transA")[operand], 0)
    return Product(node, operand, weights.T if bool(flag) != bool(operand) else weights)


def stored(value: ir.Value | None) -> Array | None:
    """The content of a weight, also behind the Transpose or Cast that an exporter left in."""
    if value is None:
        return None
    if value.const_value is not None:
        return value.const_value.numpy()
    if (node := producer(value, "Transpose", "Identity", "Cast")) is None:
        return None
    if (array := stored(node.inputs[0])) is None or node.op_type == "Identity":
        return array
    if node.op_type == "Transpose":
        return array.transpose(queries.attribute(node, "perm"))
    return array.astype(np.float32) if value.dtype == ir.DataType.FLOAT else None
