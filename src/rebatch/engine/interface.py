"""Add the batched model's inputs and outputs to the graph that is being built."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import Builder
from rebatch.engine.values import STACKED, Batched, Placement, Value
from rebatch.graph.shapes import Shape, dims_of
from rebatch.settings import Axis
from rebatch.signature.declaring import declare

ROWS_CHECK = "rebatch/all_inputs_must_have_the_same_number_of_rows"  # the runtime's error shows it


def placement_of(axis: Axis) -> Placement:
    return STACKED if axis == "new" else axis


def add_input(builder: Builder, original: ir.Value, shape: Shape | None, axis: Axis) -> Value:
    tensor = declare(builder.input(None, None), original, shape, axis)
    return Value(dims_of(original), original.dtype).placed(builder, tensor, placement_of(axis))


def count_rows(builder: Builder, inputs: Sequence[Value]) -> ir.Value:
    """The number of rows, which all inputs that are not shared must have."""
    per_row = [value for value in inputs if isinstance(value, Batched)]
    require_equal_rows(builder, per_row)
    first = per_row[0]
    axis = first.layout or 0
    return builder.sizes(first.views[first.layout], axis, axis + 1)


def require_equal_rows(builder: Builder, inputs: Sequence[Batched]) -> None:
    """Make the run fail unless the inputs have one number of rows. A single row would broadcast.

    The check reads only shapes, and no other node reads its result. So it comes between no nodes
    that the runtime fuses, and moves no tensor to or from a GPU. onnxruntime runs it all the same.
    """
    if len(inputs) < 2:
        return
    shapes, places, length = [], [], 0
    for x in inputs:
        value, shape = x.views[x.layout], views.view_shape(x.shape, x.layout)
        shapes.append(builder.sizes(value, 0, 1) if shape is None else builder.op("Shape", value))
        places.append(length + (x.layout or 0))
        length += 1 if shape is None else len(shape)
    sizes = builder.concat(*shapes)
    counts = (builder.op("Gather", sizes, order) for order in (places, [*places[1:], places[0]]))
    # Unless all are equal, some count exceeds the next, and is then an index that is out of range.
    # Only the CPU's Gather fails on that, but onnxruntime computes on shapes there for a GPU too.
    check = builder.node("Gather", [[0], builder.op("Sub", *counts)], {})
    check.name = ROWS_CHECK
    builder.checks += check.outputs


def add_output(builder: Builder, value: ir.Value, produced: set[ir.Value]) -> ir.Value:
    """Append an output, copied unless it is a node's result that no other output uses."""
    if value not in produced:
        value = builder.op("Identity", value)
    produced.discard(value)
    builder.outputs.append(value)
    return value
