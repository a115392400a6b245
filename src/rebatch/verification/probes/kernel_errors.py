"""Kernels whose rounding error is absolute, and so does not shrink with their result.

onnxruntime computes Sigmoid as 0.5 plus a ratio of polynomials, and Elu as an exponential minus 1.
A result near zero then has the error of a number near 1. The probe adds that error to these
operators only, and only for the inputs at which it arises.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries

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


def _number(tape: ir.tape.Tape, value: float) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(value, np.float32))})


def random_sign(tape: ir.tape.Tape, drawn: ir.Value) -> ir.Value:
    """Nodes that give 1 for a positive draw, and -1 for any other. Sign needs a later opset."""
    is_positive = tape.op("Cast", [tape.op("Greater", [drawn, _number(tape, 0)])], {"to": 1})
    return tape.op("Sub", [tape.op("Add", [is_positive, is_positive]), _number(tape, 1)])


def error_size(
    tape: ir.tape.Tape, error: AbsoluteError, operand: ir.Value | None, dtype: ir.DataType
) -> ir.Value:
    """Nodes that compute, in float32, the error of each result of a kernel with this `operand`."""
    size = _number(tape, error.units * _UNIT[dtype])
    if error.lowest_input is None:
        return size
    x = tape.op("Cast", [operand], {"to": 1})
    lowest, zero = _number(tape, error.lowest_input), _number(tape, 0)
    arises = tape.op("And", [tape.op("Greater", [x, lowest]), tape.op("Less", [x, zero])])
    size = tape.op("Mul", [size, tape.op("Cast", [arises], {"to": 1})])
    if not error.is_gate:
        return size
    # An infinite input is outside the range, and must not turn the error of zero into NaN.
    return tape.op("Mul", [size, tape.op("Min", [tape.op("Max", [x, lowest]), zero])])
