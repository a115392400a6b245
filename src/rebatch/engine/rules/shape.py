"""Operators that read or rearrange a tensor's shape."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import END
from rebatch.engine.call import Call
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import (
    batch_beside_axis,
    batch_first_input,
    layout_avoiding,
    layout_without,
    select,
)
from rebatch.engine.values import STACKED, Batched, Shared, Value, shifted
from rebatch.graph.shapes import fully_fixed


def _row_shape(context: Context, x: Batched) -> ir.Value:
    builder = context.builder
    if x.layout is STACKED or x.shape is None or x.shape[x.layout] is None:
        return builder.sizes(context.view(x, STACKED), 1)
    view = context.view(x, x.layout)
    own = [x.shape[x.layout] or 0]
    return builder.concat(builder.sizes(view, 0, x.layout), own, builder.sizes(view, x.layout + 1))


@rule("Shape")
def shape(context: Context, call: Call) -> Shared:
    whole = _row_shape(context, call.batched())
    start, end = call.attribute("start", 0), call.attribute("end", END)
    return call.shared_result(context.builder.slice(whole, 0, start, end))


@rule("Size")
def size(context: Context, call: Call) -> Shared:
    builder = context.builder
    sizes = builder.concat([1], _row_shape(context, call.batched()))  # a scalar has no sizes
    return call.shared_result(builder.op("ReduceProd", sizes, keepdims=0))


@rule("EyeLike")
def eye_like(context: Context, call: Call) -> Shared:
    builder, x = context.builder, call.batched()
    like_a_row = builder.op("Expand", builder.zero(x.type), _row_shape(context, x))
    return call.shared_result(call.emit([like_a_row])[0])


def _fixed_result(call: Call) -> tuple[int, ...] | None:
    """The result's shape, if it and the input's are both fixed."""
    return None if fully_fixed(call[0].shape) is None else fully_fixed(call.row().shape)


@rule("Reshape")
def reshape(context: Context, call: Call) -> Batched:
    builder, x, target = context.builder, call.batched(), call.shared(1)
    if (fixed := _fixed_result(call)) is not None:
        return views.reshaped(x, fixed)
    # A 0 copies the input's size at its place, so the batch and the row's own zeros stay aligned.
    batch = builder.batch if call.attribute("allowzero") else [0]
    if x.layout == views.default_layout(x.shape) == views.default_layout(call.row().shape) == 0:
        whole = builder.concat(batch, builder.slice(target, 0, 1))
        return call.result(call.emit([context.view(x, 0), whole])[0], 0)
    whole = builder.concat(batch, target)
    return call.result(call.emit([context.view(x, STACKED), whole])[0], STACKED)


@rule("Flatten")
def flatten(context: Context, call: Call) -> Batched:
    x = call.batched()
    if (fixed := _fixed_result(call)) is not None:
        return views.reshaped(x, fixed)
    # [B, *S] -> [B * prod(S[:axis]), prod(S[axis:])]
    axis = x.axis(call.attribute("axis", 1))
    return call.result(call.emit([context.view(x, STACKED)], axis=axis + 1)[0], 0)


@rule("Unsqueeze")
def unsqueeze(context: Context, call: Call) -> Value:
    builder, x, axes = context.builder, call.batched(), call.integers("axes", 1)
    if x.shape is None:
        moved = [shifted(axis, STACKED) for axis in axes]
        return call.result(builder.unsqueeze(context.view(x, STACKED), *moved), STACKED)
    return views.unsqueezed(builder, x, [axis % (x.rank + len(axes)) for axis in axes])


@rule("Squeeze")
def squeeze(context: Context, call: Call) -> Batched:
    x = call.batched()
    # With no axes the operator would also drop the batch, whenever it is 1.
    axes = call.integers("axes", 1) or [k for k, size in enumerate(x.fixed) if size == 1]
    layout = layout_avoiding(x, axes)
    batch_axis = layout_without(x, layout, axes)
    if (fixed := _fixed_result(call)) is not None:
        return views.reshaped(x, fixed, batch_axis)
    moved = [shifted(axis, layout) for axis in axes]
    return call.result(context.builder.squeeze(context.view(x, layout), *moved), batch_axis)


@rule("Transpose")
def transpose(context: Context, call: Call) -> Results:
    x = call.batched()
    order = list(call.attribute("perm") or range(x.rank)[::-1])
    if order == sorted(order):
        return x
    at = x.layout
    # A batch that is merged into a longer axis would be moved out of last place again at once.
    if at is STACKED or x.shape is None or (x.shape[at] != 1 and order[-1] == at):
        return batch_first_input(context, call, STACKED, perm=[0, *(axis + 1 for axis in order)])
    return call.emit_batched([context.view(x, at)], order.index(at), perm=order)


@rule("Concat")
def concat(context: Context, call: Call) -> Results:
    if len(call.inputs) == 1:
        return call[0]
    return batch_beside_axis(context, call, call.attribute("axis"), range(len(call.inputs)))


@rule("QLinearConcat", domain=MICROSOFT)
def quantized_concat(context: Context, call: Call) -> list[Batched]:
    return batch_beside_axis(context, call, call.attribute("axis"), range(2, len(call.inputs), 3))


@rule("Split")
def split(context: Context, call: Call) -> Results:
    x = call.batched()
    if len(call.node.outputs) == 1:
        return x
    return batch_beside_axis(context, call, call.attribute("axis", 0))


@rule("Expand")
def expand(context: Context, call: Call) -> Batched:
    builder, x, target = context.builder, call.batched(), call.shared(1)
    fixed = _fixed_result(call)
    if fixed is not None and np.prod(fixed) == np.prod(x.fixed):
        return views.reshaped(x, fixed)
    # Expand broadcasts both ways, so it batches like an operator with a shared operand.
    row = call.row()
    full = views.with_rank(builder, x, row.rank)
    assert isinstance(full, Batched)
    layout = full.layout if full.layout is not STACKED and row.dims[full.layout] == 1 else STACKED
    return call.result(call.emit([context.view(full, layout), target])[0], layout)


@rule("Tile")
def tile(context: Context, call: Call) -> Batched:
    x, repeats = call.batched(), call.shared(1)
    known = call[1].constant
    layout = STACKED if known is None else layout_avoiding(x, np.flatnonzero(known != 1).tolist())
    if layout is STACKED:
        repeats = context.builder.concat([1], repeats)
    return call.result(call.emit([context.view(x, layout), repeats])[0], layout)


@rule("Trilu")
@rule("Trilu", domain=MICROSOFT)
def trilu(context: Context, call: Call) -> Results:
    x = call[0]
    if not call.is_batched(1):
        return batch_first_input(context, call, layout_avoiding(x, [-2, -1]))
    rows, columns = x.fixed[-2:]
    diagonals = context.constant(np.arange(columns) - np.arange(rows)[:, None])
    outside = context.apply("Less" if call.attribute("upper", 1) else "Greater", diagonals, call[1])
    return select(context, outside, context.constant(0, x.type), x)


@rule("ReverseSequence")
def reverse_sequence(context: Context, call: Call) -> list[Batched]:
    axis = call.attribute("batch_axis", 1)
    return call.emit_batched([context.view(call[0], axis), context.view(call[1], 0)], axis)


@rule("Compress")
def compress(context: Context, call: Call) -> list[Batched]:
    x, condition, axis = call.batched(), call.shared(1), call.attribute("axis")
    if axis is None:
        flat = context.builder.op("Flatten", context.view(x, STACKED), axis=1)
        return call.emit_batched([flat, condition], STACKED, axis=1)
    return batch_first_input(context, call, STACKED, axis=shifted(axis, STACKED))
