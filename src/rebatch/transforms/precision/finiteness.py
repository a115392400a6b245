"""Find out from an earlier layer's scale whether an input holds NaN, which saves a pass over it.

An int8 layer's result is its scale times a bounded sum, plus the bias. So a vector of it holds NaN
only if that scale is not finite, and infinity only if the scale times the bound is not.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from rebatch.graph.editor import Editor
from rebatch.runtime.arrays import Array
from rebatch.transforms.matching import producer

_NAN_ONLY_FROM_NAN = ("Relu", "Elu", "Tanh", "Sigmoid")
_LARGEST = 1e30  # of a bound or a bias, so that neither can overflow by itself


class Witnesses:
    def __init__(self) -> None:
        self._layers: dict[ir.Value, tuple[ir.Value, float]] = {}

    def record(self, y: ir.Value, scale: ir.Value, column_sums: Array, bias: Array | None) -> None:
        """`column_sums` has the sum of the magnitudes in each column of weights."""
        bound = 2 * 255 * float(column_sums.max())  # twice, to leave room for the bias
        if bound < _LARGEST and (bias is None or (np.abs(bias) < _LARGEST).all()):
            self._layers[y] = scale, max(bound, 1.0)

    def of(self, editor: Editor, x: ir.Value) -> ir.Value | None:
        """A number for each vector of `x`, which is not finite if the vector holds NaN."""
        if (node := producer(x, *_NAN_ONLY_FROM_NAN)) and node.inputs[0] in self._layers:
            return self._layers[node.inputs[0]][0]
        if mul := producer(x, "Mul"):  # a SiLU makes NaN of -inf as well
            for y, gate in mul.inputs, mul.inputs[::-1]:
                sigmoid = producer(gate, "Sigmoid")
                if sigmoid and sigmoid.inputs[0] is y and y in self._layers:
                    return editor.op("Mul", *self._layers[y])
        return None
