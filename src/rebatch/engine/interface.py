"""Add the batched model's inputs and outputs to the graph that is being built."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.engine.builder import Builder
from rebatch.engine.values import STACKED, Batched, Layout, Shared, Value
from rebatch.graph.shapes import Shape, dims_of
from rebatch.settings import Axis
from rebatch.signature.declaring import declare


def layout_of(axis: Axis) -> Layout:
    return axis if isinstance(axis, int) else STACKED


def add_input(builder: Builder, original: ir.Value, shape: Shape | None, axis: Axis) -> Value:
    value = declare(builder.input(None, None), original, shape, axis)
    if axis == "shared":
        return Shared(dims_of(original), original.dtype, value)
    layout = layout_of(axis)
    return Batched(dims_of(original), original.dtype, builder, layout, {layout: value})


def add_output(builder: Builder, value: ir.Value, produced: set[ir.Value]) -> ir.Value:
    """Append an output, copied unless it is a node's result that no other output uses."""
    if value not in produced:
        value = builder.op("Identity", value)
    produced.discard(value)
    builder.outputs.append(value)
    return value
