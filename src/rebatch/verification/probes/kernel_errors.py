"""Kernels whose rounding error is absolute, and so does not shrink with their result.

onnxruntime computes Sigmoid as 0.5 plus a ratio of polynomials, and Elu as an exponential minus 1.
A result near zero then has the error of a number near 1. The probe adds that error to these
operators only, and only for the inputs at which it arises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.editor import Editor

# The spacing of the numbers just below 1. These kernels compute float16 in float32.
_UNIT = {ir.DataType.DOUBLE: 2.0**-53, ir.DataType.FLOAT: 2.0**-24, ir.DataType.FLOAT16: 2.0**-24}
_FLOAT = ir.DataType.FLOAT

# Adds nodes that compute in float32, for a node and one of its results, the error in those units.
_Units = Callable[[Editor, ir.Node, ir.Value], ir.Value | float]


def _below_zero(
    units: float, lowest: float, is_gate: bool, editor: Editor, node: ir.Node, _: ir.Value
) -> ir.Value:
    """The error arises for inputs between `lowest` and zero. A gate multiplies it by its input."""
    x = editor.cast(node.inputs[0], _FLOAT)
    arises = editor.op("And", editor.op("Greater", x, lowest), editor.op("Less", x, 0.0))
    size = editor.op("Mul", editor.cast(arises, _FLOAT), units)
    # An infinite input is outside the range, and must not turn the error of zero into NaN.
    within = editor.op("Min", editor.op("Max", x, lowest), 0.0) if is_gate else 1.0
    return editor.op("Mul", size, within)


def _gated_state(editor: Editor, node: ir.Node, _: ir.Value) -> ir.Value | float:
    """A gate that should be shut lets a trace of the last state through, which may be huge."""
    state = queries.optional_input(node, 6 if node.op_type == "LSTM" else 5)
    return 0.0 if state is None else editor.op("Mul", _largest(editor, state), 6.0)


def _all_masked(editor: Editor, node: ir.Node, result: ir.Value) -> ir.Value | float:
    """The kernel adds -10000 to a hidden score, which leaves it ten bits after the point.

    That shows only in a row whose mask hides every place.
    """
    mask = queries.optional_input(node, 3 if node.op_type == "Attention" else 4)
    if mask is None or not node.domain:
        return 0.0
    is_hidden = editor.cast(editor.op("Less", _largest(editor, mask), 0.5), _FLOAT)
    return editor.op("Mul", editor.op("Mul", is_hidden, _largest(editor, result)), 2.0**13)


def _largest(editor: Editor, value: ir.Value) -> ir.Value:
    """The largest magnitude, kept finite so that no error is NaN."""
    largest = editor.op("ReduceMax", editor.op("Abs", editor.cast(value, _FLOAT)), keepdims=0)
    return editor.op("Min", largest, 1e30)


# Sigmoid's kernel gives one value for all inputs below -18.
_GATE = functools.partial(_below_zero, 2.0, -18.5, True)
_ERRORS: dict[str, _Units] = {
    "Sigmoid": functools.partial(_below_zero, 2.0, -18.5, False),
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Swish"), _GATE),
    **dict.fromkeys(("Elu", "Celu"), functools.partial(_below_zero, 1.0, -1.0, False)),
    "Selu": functools.partial(_below_zero, 2.0, -1.0, False),
    "LogSoftmax": lambda *_: 2.0,
    **dict.fromkeys(("GRU", "LSTM"), _gated_state),
    **dict.fromkeys(("Attention", "MultiHeadAttention"), _all_masked),
}


def absolute_error(editor: Editor, result: ir.Value, dtype: ir.DataType) -> ir.Value | None:
    """Nodes that compute, in float32, the absolute error of a node's result, if it has one."""
    node = result.producer()
    assert node is not None
    units: ir.Value | float = 0.0
    if node.domain == "ai.onnx.ml":
        units = 2.0 * (queries.attribute(node, "post_transform") == "LOGISTIC")
    elif queries.operator(node) in _ERRORS:
        units = _ERRORS[node.op_type](editor, node, result)
    if isinstance(units, float):
        return editor.constant(units * _UNIT[dtype]) if units else None
    return editor.op("Mul", units, _UNIT[dtype])
