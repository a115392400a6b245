"""Resampling of images and transforms of signals."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from rebatch import graphs
from rebatch.engine import views
from rebatch.engine.builder import Operand
from rebatch.engine.call import Call
from rebatch.engine.driver import Context
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import as_samples, on_first
from rebatch.engine.values import STACKED, Batched, Decline, Value


@rule("GridSample")
@rule("GridSample", domain=MICROSOFT)
def grid_sample(context: Context, call: Call) -> list[Batched]:
    return as_samples(context, call, {0: 0, 1: 0})


@rule("AffineGrid")
def affine_grid(context: Context, call: Call) -> list[Batched]:
    builder, size = context.builder, call.shared(1)
    assert size is not None
    samples = builder.op("Mul", builder.slice(size, 0, 0, 1), builder.batch)
    size = builder.concat(samples, builder.slice(size, 0, 1))
    return call.results(call.emit([context.view(call[0], 0), size]), 0)


@rule("RoiAlign")
def roi_align(context: Context, call: Call) -> list[Batched]:
    builder, x = context.builder, call[0]
    boxes = context.view(call[1], 0)
    if not call.is_batched(0):
        return call.results(call.emit([call.shared(0), boxes, context.view(call[2], 0)]), 0)
    if (images := x.dims[0]) is None:
        raise Decline("the number of images in a row is not fixed")
    own = builder.checked_index(context.view(call[2], STACKED), images)
    moved = builder.op("Add", own, builder.op("Mul", builder.row_numbers(1), images))
    return call.results(
        call.emit([context.view(x, 0), boxes, builder.op("Reshape", moved, [-1])]), 0
    )


@rule("Resize", "Upsample")
def resize(context: Context, call: Call) -> Value | list[Batched]:
    """The batch rides on a first axis that is not resized. If the row has none, it gets one."""
    builder, x = context.builder, call.batched()
    inputs: list[Operand] = [None, *call.shared_from(1)]
    axes = [x.axis(axis) for axis in call.attribute("axes", range(x.rank))]
    if 0 not in axes:
        return on_first(context, call, 0)
    if axes != list(range(x.rank)):
        raise Decline("it lists its axes in another order")
    at_scales = min(2, len(inputs) - 1)
    by_sizes = (sizes := call.optional(3)) is not None and sizes.shape != (0,)
    scales = None if by_sizes else call.attribute("scales") or call[at_scales].constant
    if not by_sizes and scales is None:
        raise Decline("its scales are computed at run time")
    if by_sizes and call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Decline("the batch size would enter its aspect ratio")
    if call.attribute("coordinate_transformation_mode") in (
        "tf_crop_and_resize",
        "tf_half_pixel_for_nn",
    ):
        raise Decline("its coordinates could reach from one row into the next")
    keeps_first = x.dims[0] is not None and call.row().dims[0] == x.dims[0]
    keeps_first = keeps_first and (scales is None or scales[0] == 1)
    # Interpolation has kernels for two or three resized axes behind two that are not.
    interpolates = call.attribute("mode", "nearest") != "nearest"
    added = (
        2
        if interpolates and x.rank <= 3 and (x.rank == 2 or not keeps_first)
        else int(not keeps_first)
    )
    if (interpolates and x.rank + added > 5 - (x.rank > 3 and added)) or (
        added and x.rank == 1 and interpolates
    ):
        raise Decline("it interpolates along its first axis")
    held = context.view(views.unsqueezed(builder, x, range(added)), 0)
    inputs[0], changes = held, {"axes": None}
    if by_sizes:
        scales = _whole_scales(call)
        inputs[3:] = [] if scales is not None else [_batched_sizes(context, call, held, added)]
    if scales is not None:
        scales = np.array([*[1] * added, *scales], np.float32)
        if call.attribute("scales"):
            changes["scales"] = scales.tolist()
        else:
            inputs[at_scales] = scales
    value = call.emit(inputs, **changes)[0]
    if not added:
        return call.result(value, 0)
    return call.result(builder.squeeze(value, *range(1, added)), STACKED)


def _whole_scales(call: Call) -> list[int] | None:
    """Sizes that are whole multiples, as scales. The runtime's blocked layouts need constants."""
    before, after = graphs.static(call[0].shape), graphs.static(call.row().shape)
    if (
        before is None
        or after is None
        or any(not b or a % b for b, a in zip(before, after, strict=True))
    ):
        return None
    return [a // b for b, a in zip(before, after, strict=True)]


def _batched_sizes(context: Context, call: Call, held: ir.Value, added: int) -> ir.Value:
    builder, sizes = context.builder, call.shared(3)
    assert sizes is not None
    return builder.concat(
        builder.sizes(held, 0, added or 1), builder.slice(sizes, 0, 0 if added else 1)
    )


@rule("STFT")
def stft(context: Context, call: Call) -> list[Batched]:
    return as_samples(context, call, {0: 0})


@rule("DFT")
def dft(context: Context, call: Call) -> list[Batched]:
    x, is_input = call.batched(), context.builder.opset >= 20
    (axis,) = call.integers("axis", 2) or [-2 if is_input else 1]
    layout = 0 if x.axis(axis) else STACKED
    axis, held = x.axis(axis) + (layout is STACKED), context.view(x, layout)
    if is_input:
        return call.results(call.emit([held, call.shared(1), axis]), layout)
    return call.results(call.emit([held, call.shared(1)], axis=axis), layout)
