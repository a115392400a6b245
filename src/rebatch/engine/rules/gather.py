"""Operators that read at indices."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import (
    batch_beside_axis,
    batch_first_input,
    batch_in_front,
    batch_inputs,
    input_views,
    layout_avoiding,
)
from rebatch.engine.values import STACKED, Batched, Value, shifted
from rebatch.graph.shapes import fully_fixed
from rebatch.runtime.faults import CHECK

# Starts the name of a one-row `Gather([0], is_faulty)`, by which a rewrite makes a row fail.
ROW_CHECK = CHECK + "The length of a row"


@rule("Gather")
def gather(context: Context, call: Call) -> Value:
    axis = call.attribute("axis", 0)
    if (name := call.node.name or "").startswith(ROW_CHECK):  # on a GPU, Gather would not fail
        zero = context.builder.zero_unless(context.view(call[1], STACKED), name.removeprefix(CHECK))
        return call.shared_result(zero)
    if not call.is_batched(0):
        return _shared_data(context, call, call[0].axis(axis))
    if not call.is_batched(1):
        return _shared_indices(context, call, axis)
    return _per_row_data_and_indices(context, call, call[0].axis(axis))


@rule("GatherBlockQuantized", domain=MICROSOFT)
def gather_quantized(context: Context, call: Call) -> Batched:
    return _shared_data(context, call, call[0].axis(call.attribute("gather_axis", 0)))


def _shared_data(context: Context, call: Call, axis: int) -> Batched:
    """Gather from shared data. The indices' axes, the batch among them, replace `axis`."""
    indices = call.batched(1)
    (value,) = call.emit(input_views(context, call, {1: indices.layout}))
    if indices.layout is STACKED:
        return batch_in_front(context, call, value, axis)
    return call.result(value, axis + indices.layout)


def _shared_indices(context: Context, call: Call, axis: int) -> Batched:
    x, indices = call.batched(), call[1]
    fixed, known = fully_fixed(call.row().shape), indices.constant
    picks_only_element = known is not None and known.size == 1 and known.item() in (0, -1)
    if picks_only_element and fixed is not None and fully_fixed(x.shape) and x.fixed[axis] == 1:
        return views.reshaped(x, fixed)
    # With the batch behind `axis`, strings would move in blocks, which onnxruntime's Gather drops.
    keeps_layout = indices.shape is not None and x.dtype != ir.DataType.STRING
    layout = layout_avoiding(x, [axis]) if keeps_layout else STACKED
    value = call.emit([context.view(x, layout), call.shared(1)], axis=shifted(axis, layout))[0]
    if layout is not STACKED and layout > x.axis(axis):
        layout += indices.rank - 1
    return call.result(value, layout)


def _per_row_data_and_indices(context: Context, call: Call, axis: int) -> Batched:
    """Lay the rows end to end along `axis`, and move each row's indices to its own part."""
    builder, x, indices = context.builder, call[0], call[1]
    size = x.dims[axis]
    length = builder.sizes(context.view(x, STACKED), axis + 1, axis + 2) if size is None else size
    inside = builder.checked_index(context.view(indices, STACKED), length)
    moved = builder.op("Add", inside, builder.op("Mul", builder.row_numbers(indices.rank), length))
    value = call.emit([context.view(x, axis), moved], axis=axis)[0]
    return batch_in_front(context, call, value, axis)


@rule("GatherElements")
def gather_elements(context: Context, call: Call) -> list[Batched]:
    axis = call.attribute("axis", 0)
    if not call.is_batched(0):  # the indices may be of any length on `axis`, so x is not copied
        return batch_inputs(context, call, [1], call[0].axis(axis))
    return batch_beside_axis(context, call, axis, [0, 1])


def with_row_numbers(context: Context, indices: Value) -> ir.Value:
    """Index tuples [B, ..., k] -> [B, ..., 1 + k], each starting with its row's number."""
    builder = context.builder
    stacked = context.view(indices, STACKED)
    column = builder.concat(builder.sizes(stacked, 0, -1), [1])
    rows = builder.op("Expand", builder.row_numbers(indices.rank), column)
    return builder.concat(rows, stacked, axis=-1)


@rule("GatherND")
def gather_nd(context: Context, call: Call) -> list[Batched]:
    batch_dims = call.attribute("batch_dims", 0)
    if not call.is_batched(0) and not batch_dims:
        return batch_inputs(context, call, [1], STACKED)
    if context.builder.opset >= 12:
        return batch_inputs(context, call, [0, 1], STACKED, batch_dims=batch_dims + 1)
    x = context.view(call[0], STACKED)
    return call.emit_batched([x, with_row_numbers(context, call[1])], STACKED)


@rule("OneHot")
def one_hot(context: Context, call: Call) -> Results:
    axis = call.attribute("axis", -1)
    if not call.is_batched(2):
        return batch_first_input(context, call, STACKED, axis=shifted(axis, STACKED))
    if call.is_batched(1):
        raise Decline("its depth differs between rows")
    indices, depth = (context.cast(call[k], ir.DataType.INT64) for k in (0, 1))
    hot = context.apply("OneHot", indices, depth, [0, 1], axis=axis)
    return context.apply("Gather", call[2], hot)
