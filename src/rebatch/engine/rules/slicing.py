"""Slice and Pad, with shared bounds or with bounds for each row."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import rule
from rebatch.engine.rules.common import batch_first_input, layout_avoiding, reshape, select
from rebatch.engine.values import STACKED, Batched, Value, shifted
from rebatch.graph import queries

_TO_THE_END = 2**31 - 1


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
        if (start, step) != (0, 1) or end < ((x.shape and x.shape[axis]) or _TO_THE_END)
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
    picked = context.apply("Gather", bounds, context.constant(index))
    return context.apply("Cast", picked, to=int(ir.DataType.INT64))


def _select(context: Context, condition: Value, chosen: Value | int, other: Value | int) -> Value:
    both = (context.constant(v) if isinstance(v, int) else v for v in (chosen, other))
    return context.apply("Where", condition, *both)


def _clamp(context: Context, x: Value, low: int, high: int) -> Value:
    x = _select(context, context.apply("Less", x, context.constant(low)), low, x)
    return _select(context, context.apply("Greater", x, context.constant(high)), high, x)


def _slice_each_row(context: Context, call: Call, axes: list[int]) -> Value:
    """A window of a fixed length is a Gather at its start plus 0, 1, ..."""
    apply, number = context.apply, context.constant
    x, steps = call[0], call.integers("steps", 4) or [1] * len(axes)
    for k, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        size, length = x.dims[axis], call.row().dims[axis]
        if size is None or length is None or step < 1:
            raise Decline("its window has no fixed length, or runs backwards")
        bounds = []
        for bound in (_element(context, call[1], k), _element(context, call[2], k)):
            wrap = _select(context, apply("Less", bound, number(0)), size, 0)
            bounds.append(_clamp(context, apply("Add", bound, wrap), 0, size))
        count = apply(
            "Div", apply("Add", apply("Sub", bounds[1], bounds[0]), number(step - 1)), number(step)
        )
        # A window that the tensor's end cuts short gets an index out of range, and fails the run.
        start = _select(context, _equal(context, count, length), bounds[0], size)
        x = apply("Gather", x, apply("Add", start, number(np.arange(length) * step)), axis=axis)
    return x


def _equal(context: Context, x: Value, number: int) -> Value:
    return context.apply("Equal", x, context.constant(number))


@rule("Pad")
def pad(context: Context, call: Call) -> Value | list[Batched]:
    if call.is_batched(1, 2):
        return _pad_each_row(context, call)
    builder, x = context.builder, call.batched()
    if axes := call.integers("axes", 3):
        layout = layout_avoiding(x, axes)
        moved = [shifted(axis, layout) for axis in axes]
        inputs = [context.view(x, layout), call.shared(1), call.shared(2), moved]
        return call.results(call.emit(inputs), layout)
    if (pads := queries.integers(call.node, "pads", 1)) is None:
        halves = builder.op("Reshape", call.shared(1), [2, -1])
        widened = builder.concat(np.zeros((2, 1), np.int64), halves, axis=1)
        inputs = [context.view(x, STACKED), builder.op("Reshape", widened, [-1]), call.shared(2)]
        return call.results(call.emit(inputs), STACKED)
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    layout = layout_avoiding(x, [k for k in range(len(before)) if before[k] or after[k]])
    if layout is not STACKED:
        return batch_first_input(context, call, layout)
    view, pads = context.view(x, STACKED), [0, *before, 0, *after]
    if builder.opset < 11:
        return call.results(call.emit([view], pads=pads), STACKED)
    return call.results(call.emit([view, pads, call.shared(2)]), STACKED)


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
        # Pads that do not add up to the fixed length get an index out of range, and fail the run.
        checked = _select(
            context, _equal(context, apply("Add", before, after), length - size), inside, size
        )
        x = apply("Gather", x, checked, axis=axis)
        if mode == "constant":
            kept = reshape(
                context, apply("Equal", source, inside), [length, *[1] * (x.rank - axis - 1)]
            )
            x = select(context, kept, x, fill)
    return x


@rule("CenterCropPad")
def center_crop_pad(context: Context, call: Call) -> list[Batched]:
    axes = call.attribute("axes") or range(call[0].rank)
    return batch_first_input(context, call, STACKED, axes=[shifted(axis, STACKED) for axis in axes])
