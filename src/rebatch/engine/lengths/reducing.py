"""Operators that combine the places along some axes."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from rebatch.engine.call import required_integers
from rebatch.engine.decline import Decline
from rebatch.engine.lengths.writer import INT64, Full, Length, Writer
from rebatch.graph.queries import attribute

# The element that changes no result. For integers an infinity stands for the end of their range.
NEUTRAL = {
    **dict.fromkeys(["ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceLogSum"], 0.0),
    **dict.fromkeys(["ReduceL1", "ReduceL2"], 0.0),
    **dict.fromkeys(["ReduceMax", "ReduceLogSumExp", "ArgMax"], -np.inf),
    **dict.fromkeys(["ReduceMin", "ArgMin"], np.inf),
    "ReduceProd": 1.0,
}


def _neutral(node: ir.Node, dtype: ir.DataType) -> float:
    neutral = NEUTRAL[node.op_type]
    if dtype.is_floating_point() or np.isfinite(neutral):
        return neutral
    if node.op_type == "ReduceLogSumExp" or dtype == ir.DataType.BOOL:
        raise Decline("its type has no neutral element")
    return int(dtype.min if neutral < 0 else dtype.max)


def _after(node: ir.Node, x: Full, axes: Collection[int]) -> dict[int, Length]:
    if not attribute(node, "keepdims", 1):
        return x.lengths_without(axes)
    return {axis: length for axis, length in x.lengths.items() if axis not in axes}


def reduce(w: Writer, node: ir.Node, x: Full, *_: Full | None) -> list[Full]:
    listed = required_integers(node, "axes", 1)
    every = () if attribute(node, "noop_with_empty_axes") else range(x.rank)
    axes = sorted({axis % x.rank for axis in listed or every})
    value = w.fill(x, x.lengths_on(axes), _neutral(node, x.type))
    if node.op_type != "ReduceMean" or not x.lengths_on(axes):
        return [Full(w.like(node, value, *node.inputs[1:])[0], _after(node, x, axes))]
    wide = x.type if x.type.bitwidth >= 32 else ir.DataType.FLOAT  # a sum outgrows 16 bits
    wide = wide if x.type.is_floating_point() else INT64
    keepdims = attribute(node, "keepdims", 1)
    total = w.op("ReduceSum", w.cast(value, wide), axes=axes, keepdims=keepdims)
    count = functools.reduce(functools.partial(w.op, "Mul"), (w.size(x, axis) for axis in axes))
    mean = w.op("Div", total, w.cast(w.most(count, 1), wide))  # onnxruntime's mean of nothing is 0
    return [Full(w.cast(mean, x.type), _after(node, x, axes))]


def arg_reduce(w: Writer, node: ir.Node, x: Full) -> list[Full]:
    axes = [attribute(node, "axis", 0) % x.rank]
    for length in x.lengths_on(axes).values():
        if attribute(node, "select_last_index"):
            raise Decline("a place beyond the length could win a tie")
        w.require(length, node, w.op("Greater", length.count, 0))
    value = w.fill(x, x.lengths_on(axes), _neutral(node, x.type))
    return [Full(w.like(node, value)[0], _after(node, x, axes))]


def softmax(w: Writer, node: ir.Node, x: Full) -> list[Full]:
    flattens = w.editor.opset < 13
    axis = attribute(node, "axis", 1 if flattens else -1) % x.rank
    axes = range(axis, x.rank if flattens else axis + 1)
    return [Full(w.like(node, w.fill(x, x.lengths_on(axes), -np.inf))[0], x.lengths)]


def normalization(w: Writer, node: ir.Node, x: Full, *weights: Full | None) -> list[Full]:
    axes = range(attribute(node, "axis", -1) % x.rank, x.rank)
    if x.lengths_on(axes) or any(v and (v.lengths or v.rank > len(axes)) for v in weights):
        raise Decline("it normalises over a length")
    return [Full(value, x.lengths) for value in w.like(node, x.value, *node.inputs[1:])]
