"""Kernels whose rounding error is absolute, and so does not shrink with their result.

onnxruntime computes Sigmoid as 0.5 plus a ratio of polynomials, and Elu as an exponential minus 1.
A result near zero then has the error of a number near 1. The probe adds that error to these
operators only, and only for the inputs at which it arises.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.editor import Editor

# The spacing of the numbers just below 1. These kernels compute float16 in float32.
_UNIT = {ir.DataType.DOUBLE: 2.0**-53, ir.DataType.FLOAT: 2.0**-24, ir.DataType.FLOAT16: 2.0**-24}


@dataclass(frozen=True)
class AbsoluteError:
    units: float
    # The error arises for inputs between this number and zero or, with None, for any input.
    lowest_input: float | None = None
    is_gate: bool = False  # the kernel multiplies the inexact value by its input


# Sigmoid's kernel gives one value for all inputs below -18.
_SIGMOID = AbsoluteError(2, -18.5)
_GATE = AbsoluteError(2, -18.5, is_gate=True)
_ERRORS = {
    "Sigmoid": _SIGMOID,
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Swish"), _GATE),
    **dict.fromkeys(("Elu", "Celu"), AbsoluteError(1, -1)),
    "Selu": AbsoluteError(2, -1),
    "LogSoftmax": AbsoluteError(2),
}


def absolute_error(node: ir.Node) -> AbsoluteError | None:
    if node.domain == "ai.onnx.ml":
        is_logistic = queries.attribute(node, "post_transform") == "LOGISTIC"
        return AbsoluteError(_SIGMOID.units) if is_logistic else None
    return _ERRORS.get(node.op_type) if node.domain in ("", "com.microsoft") else None


def random_sign(editor: Editor, drawn: ir.Value) -> ir.Value:
    """Nodes that give 1 for a positive draw, and -1 for any other. Sign needs a later opset."""
    is_positive = editor.cast(editor.op("Greater", drawn, 0.0), ir.DataType.FLOAT)
    return editor.op("Sub", editor.op("Add", is_positive, is_positive), 1.0)


def error_size(
    editor: Editor, error: AbsoluteError, operand: ir.Value | None, dtype: ir.DataType
) -> ir.Value:
    """Nodes that compute, in float32, the error of each result of a kernel with this `operand`."""
    size = editor.constant(error.units * _UNIT[dtype])
    if error.lowest_input is None:
        return size
    x, lowest = editor.cast(operand, ir.DataType.FLOAT), float(error.lowest_input)
    arises = editor.op("And", editor.op("Greater", x, lowest), editor.op("Less", x, 0.0))
    size = editor.op("Mul", size, editor.cast(arises, ir.DataType.FLOAT))
    if not error.is_gate:
        return size
    # An infinite input is outside the range, and must not turn the error of zero into NaN.
    return editor.op("Mul", size, editor.op("Min", editor.op("Max", x, lowest), 0.0))
