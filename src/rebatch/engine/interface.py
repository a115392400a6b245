"""The inputs and outputs of the batched model: their names, types and declared shapes."""

from __future__ import annotations

import onnx_ir as ir

from rebatch import graphs
from rebatch.engine.analysis.symbols import GENERATED, sizes
from rebatch.engine.axes import Declared
from rebatch.engine.builder import Builder
from rebatch.engine.values import STACKED, Batched, Layout, Shared, Value
from rebatch.graphs import Dims
from rebatch.settings import Axis

BATCH = "batch"


def layout_of(axis: Axis) -> Layout:
    return axis if isinstance(axis, int) else STACKED


def output_sizes(value: ir.Value, declared: Declared | None) -> Declared | None:
    """What is inferred for one row, and what the file declares where that is more."""
    inferred = sizes(value)
    if inferred is None:
        return declared or None
    if declared is None or len(declared) != len(inferred):
        declared = [None] * len(inferred)
    return [
        size if isinstance(size, int) else promise or (None if size.startswith(GENERATED) else size)
        for size, promise in zip(inferred, declared, strict=True)
    ]


def fixed_part(shape: Declared | None) -> Dims | None:
    return None if shape is None else tuple(s if isinstance(s, int) else None for s in shape)


def declare(value: ir.Value, original: ir.Value, shape: Declared | None, axis: Axis) -> ir.Value:
    value.name, value.type, value.doc_string = original.name, original.type, original.doc_string
    value.metadata_props.update(original.metadata_props)
    value.shape = None
    if shape is not None and graphs.is_tensor(original):
        # Only the batch may carry its name, or the runtime takes two sizes for one.
        own: Declared = [f"{BATCH}_in_row" if size == BATCH else size for size in shape]
        if isinstance(axis, int):
            own[axis] = BATCH
        value.shape = ir.Shape([BATCH, *own] if axis == "new" else own)
    return value


def add_input(builder: Builder, original: ir.Value, shape: Declared | None, axis: Axis) -> Value:
    value = declare(builder.input(None, None), original, shape, axis)
    if axis == "shared":
        return Shared(graphs.dims(original), original.dtype, value)
    layout = layout_of(axis)
    return Batched(graphs.dims(original), original.dtype, builder, layout, {layout: value})


def add_output(builder: Builder, value: ir.Value, produced: set[ir.Value]) -> ir.Value:
    """Append an output, through a copy unless it is a node's result that is still unclaimed."""
    if value not in produced:
        value = builder.op("Identity", value)
    produced.discard(value)
    builder.outputs.append(value)
    return value
