"""Slice, Pad and Range, with shared bounds or with bounds for each row."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from rebatch.engine.builder import TO_THE_END
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import rule
from rebatch.engine.rules.common import batch_first_input, layout_avoiding, reshape, select
from rebatch.engine.values import STACKED, Batched, Shared, Value, shifted
from rebatch.graph import queries
from rebatch.graph.windows import Window


@rule("Slice")
def slice_(context: Context, call: Call) -> Value:
    axes = call.integers("axes", 3) or list(range(_bound_count(call)))
    if call.is_batched(1, 2):
        return _slice_each_row(context, call, axes)
    x = call.batched()
    starts, ends = (queries.integers(call.node, *place) for place in (("starts", 1), ("ends", 2)))
    steps = queries.integers(call.node, "steps", 4)
    if starts is None or ends is None or steps is None:
        layout = layout_avoiding(x, axes)
        moved = np.array([shifted(axis, layout) for axis in axes], call[1].type.numpy())
        inputs = [context.view(x, layout), call.shared(1), call.shared(2), moved, call.shared(4)]
        return call.result(call.emit(inputs)[0], layout)
    # Tracing leaves slices such as `0:1` on the batch axis. Without them the batch can stay there.
    cuts = [
        (axis, start, end, step)
        for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True)
        if (start, step) != (0, 1) or end < ((x.shape and x.shape[axis]) or TO_THE_END)
    ]
    if not cuts:
        return x
    axes, starts, ends, steps = map(list, zip(*cuts, strict=True))
    layout = layout_avoiding(x, axes)
    axes, view = [shifted(axis, layout) for axis in axes], context.view(x, layout)
    if context.builder.opset < 10:
        return call.result(call.emit([view], starts=starts, ends=ends, axes=axes)[0], layout)
    return call.result(call.emit([view, starts, ends, axes, steps])[0], layout)


def _bound_count(call: Call) -> int:
    return len(call.attribute("starts")) if call.optional(1) is None else call[1].fixed[0]


def _element(context: Context, bounds: Value, index: int) -> Value:
    return context.cast(context.apply("Gather", bounds, index), ir.DataType.INT64)


def _clamp(context: Context, x: Value, low: int, high: Value | int) -> Value:
    x = context.apply("Where", context.apply("Less", x, low), low, x)
    return context.apply("Where", context.apply("Greater", x, high), high, x)


def _slice_each_row(context: Context, call: Call, axes: list[int]) -> Value:
    """A window that has one length for all rows is a Gather at its start plus 0, 1, ..."""
    apply, x, steps = context.apply, call[0], call.integers("steps", 4) or [1] * len(axes)
    window = context.facts.analysis.windows.get(call.node)
    for k, (axis, step) in enumerate(zip(map(x.axis, axes), steps, strict=True)):
        fixed_size, fixed_length = x.dims[axis], call.row().dims[axis]
        if step < 1 or (fixed_length is None and window is None):
            raise Decline("its window has no fixed length, or runs backwards")
        size = apply("Gather", apply("Shape", x), axis) if fixed_size is None else fixed_size
        start, end = (_position(context, _element(context, call[at], k), size) for at in (1, 2))
        count = _count(context, start, end, step)
        length, offsets = _offsets(context, count, fixed_length, step)
        fits = apply("Equal", count, length)
        if window and axis in window.repeats:
            single = apply("Equal", count, 1)
            fits, offsets = apply("Or", fits, single), apply("Where", single, 0, offsets)
        start = apply("Add", start, _zero_if(context, fits, _cut_short(call, window)))
        x = apply("Gather", x, apply("Add", start, offsets), axis=axis)
    return x


def _cut_short(call: Call, window: Window | None) -> str:
    padding = ", or convert with --pad-ragged (`pad_ragged` in the config)"
    return (
        f"The Slice node {queries.label(call.node)!r} takes a window at each row's own offset, and "
        "one is cut short by an end of the tensor, so that its row has another shape. Keep the "
        f"windows inside the tensor{padding if window and window.can_be_padded else ''}."
    )


def _position(context: Context, bound: Value, size: Value | int) -> Value:
    """Where a bound of a forward Slice lies on an axis of this size."""
    wrap = context.apply("Where", context.apply("Less", bound, 0), size, 0)
    return _clamp(context, context.apply("Add", bound, wrap), 0, size)


def _count(context: Context, start: Value, end: Value, step: int) -> Value:
    apply = context.apply
    count = apply("Div", apply("Add", apply("Sub", end, start), step - 1), step)
    return apply("Where", apply("Less", count, 0), 0, count)


def _offsets(context: Context, count: Value, fixed: int | None, step: int) -> tuple[Value, Value]:
    """A window's length, and its positions from 0. An open length is the largest `count`."""
    builder = context.builder
    if fixed is not None:
        return context.constant(fixed), context.constant(np.arange(fixed) * step)
    # Without a row the length is 1, which broadcasts to whatever it should have been.
    length = builder.largest(builder.concat(context.view(count, STACKED), builder.one_if_empty()))
    offsets = builder.op("Mul", builder.arange(builder.unsqueeze(length, 0)), step)
    return Shared((), ir.DataType.INT64, length), Shared((None,), ir.DataType.INT64, offsets)


def _zero_if(context: Context, holds: Value, message: str) -> Shared:
    """A 0 if the condition holds for every row. Otherwise the run fails with the message."""
    builder = context.builder
    faults = builder.op("Not", context.view(holds, STACKED))
    return Shared((), ir.DataType.INT64, builder.zero_unless(faults, message))


@rule("Range")
def range_(context: Context, call: Call) -> Value:
    if call.node not in context.facts.analysis.windows:
        raise Decline("its length may differ between rows")
    (step,) = call.integers("delta", 2)
    start, end = (context.cast(call[k], ir.DataType.INT64) for k in (0, 1))
    if start.rank or end.rank:
        raise Decline("its bounds are not scalars")
    _, offsets = _offsets(context, _count(context, start, end, step), call.row().dims[0], step)
    return context.cast(context.apply("Add", start, offsets), call[0].type)


@rule("Pad")
def pad(context: Context, call: Call) -> Results:
    if call.is_batched(1, 2):
        return _pad_each_row(context, call)
    builder, x = context.builder, call.batched()
    if axes := call.integers("axes", 3):
        layout = layout_avoiding(x, axes)
        moved = [shifted(axis, layout) for axis in axes]
        inputs = [context.view(x, layout), call.shared(1), call.shared(2), moved]
        return call.emit_batched(inputs, layout)
    if (pads := queries.integers(call.node, "pads", 1)) is None:
        halves = builder.op("Reshape", call.shared(1), [2, -1])
        widened = builder.concat(np.zeros((2, 1), np.int64), halves, axis=1)
        inputs = [context.view(x, STACKED), builder.op("Reshape", widened, [-1]), call.shared(2)]
        return call.emit_batched(inputs, STACKED)
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    layout = layout_avoiding(x, [k for k in range(len(before)) if before[k] or after[k]])
    if layout is not STACKED:
        return batch_first_input(context, call, layout)
    view, pads = context.view(x, STACKED), [0, *before, 0, *after]
    if builder.opset < 11:
        return call.emit_batched([view], STACKED, pads=pads)
    return call.emit_batched([view, pads, call.shared(2)], STACKED)


def _pad_each_row(context: Context, call: Call) -> Value:
    """Each element of the result is gathered from the input, or is the fill value."""
    apply, number = context.apply, context.constant
    x, mode = call[0], call.attribute("mode", "constant")
    axes = [x.axis(axis) for axis in call.integers("axes", 3)] or list(range(x.rank))
    if mode not in ("constant", "edge"):
        raise Decline(f"its pads differ between rows in the mode {mode!r}")
    fill = call.optional(2) or number(0, x.type)
    for k, axis in enumerate(axes):
        size, length = x.fixed[axis], call.row().fixed[axis]
        before, after = (_element(context, call[1], at) for at in (k, k + len(axes)))
        source = apply("Sub", number(np.arange(length)), before)
        inside = _clamp(context, source, 0, size - 1)
        zero = _zero_if(
            context,
            apply("Equal", apply("Add", before, after), length - size),
            f"The Pad node {queries.label(call.node)!r} gives a row another size than the {length} "
            "that the file declares. Declare that size as open, and convert with --pad-ragged.",
        )
        x = apply("Gather", x, apply("Add", inside, zero), axis=axis)
        if mode == "constant":
            shape = [length, *[1] * (x.rank - axis - 1)]
            x = select(context, reshape(context, apply("Equal", source, inside), shape), x, fill)
    return x


@rule("CenterCropPad")
def center_crop_pad(context: Context, call: Call) -> list[Batched]:
    axes = call.attribute("axes") or range(call[0].rank)
    return batch_first_input(context, call, STACKED, axes=[shifted(axis, STACKED) for axis in axes])
