"""Resampling of images and transforms of signals."""

from __future__ import annotations

from typing import Any

import numpy as np

from rebatch.engine import views
from rebatch.engine.builder import Operand
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import merge_into_sample_axis
from rebatch.engine.values import STACKED, Batched
from rebatch.graph.shapes import fully_fixed

_SHIFTING_MODES = ("tf_crop_and_resize", "tf_half_pixel_for_nn")


@rule("GridSample")
@rule("GridSample", domain=MICROSOFT)
def grid_sample(context: Context, call: Call) -> list[Batched]:
    return merge_into_sample_axis(context, call, 0, 1)


@rule("AffineGrid")
def affine_grid(context: Context, call: Call) -> list[Batched]:
    builder, size = context.builder, call.shared(1)
    samples = builder.op("Mul", builder.slice(size, 0, 0, 1), builder.batch)
    whole = builder.concat(samples, builder.slice(size, 0, 1))
    return call.emit_batched([context.view(call[0], 0), whole], 0)


@rule("RoiAlign")
def roi_align(context: Context, call: Call) -> list[Batched]:
    builder, x = context.builder, call[0]
    if not call.is_batched(0):
        return merge_into_sample_axis(context, call, 1, 2)
    boxes = context.view(call[1], 0)
    if (images := x.dims[0]) is None:
        raise Decline("the number of images in a row is not fixed")
    own = builder.checked_index(context.view(call[2], STACKED), images, wraps=False)
    moved = builder.op("Add", own, builder.op("Mul", builder.row_numbers(1), images))
    return call.emit_batched([context.view(x, 0), boxes, builder.op("Reshape", moved, [-1])], 0)


@rule("Resize", "Upsample")
def resize(context: Context, call: Call) -> Batched:
    """Put the batch on a first axis that is not resized, and add one if the row has none."""
    x = call.batched()
    axes = [x.axis(axis) for axis in call.attribute("axes", range(x.rank))]
    if axes != list(range(x.rank)):
        return _resize_listed_axes(context, call, axes)
    if call.attribute("coordinate_transformation_mode") in _SHIFTING_MODES:
        raise Decline("its coordinates could reach from one row into the next")
    if (sizes := call.optional(3)) is None or sizes.shape == (0,):
        return _resize_by_scales(context, call)
    return _resize_to_sizes(context, call)


def _added_axes(call: Call, keeps_first: bool) -> int:
    """How many unit axes go in front of the row, the first of them for the batch.

    onnxruntime interpolates along every axis of a tensor of rank 2 or 3. Even at the scale 1 it
    adds 0 times the neighbour, which would spread a NaN to the next row. At the ranks 4 and 5 it
    leaves the first axis alone, and refuses to resize it.
    """
    if call.attribute("mode", "nearest") == "nearest":
        return 0 if keeps_first else 1
    if call[0].rank < 2:
        raise Decline("it interpolates a vector")
    return 2 if call[0].rank <= 3 else 0


def _inputs(context: Context, call: Call, added: int) -> list[Operand]:
    """The operator's inputs, of which the first has the added axes."""
    inputs = call.shared_except(0)
    inputs[0] = context.view(views.unsqueezed(context.builder, call[0], range(added)), 0)
    return inputs


def _resized(call: Call, inputs: list[Operand], added: int, **changes: Any) -> Batched:
    value = call.emit(inputs, **changes)[0]
    if not added:
        return call.result(value, 0)
    return call.result(call.builder.squeeze(value, *range(1, added)), STACKED)


def _resize_listed_axes(context: Context, call: Call, axes: list[int]) -> Batched:
    added = _added_axes(call, keeps_first=0 not in axes)
    if 0 in axes and not added:
        raise Decline("it lists its first axis among those that it interpolates")
    return _resized(
        call, _inputs(context, call, added), added, axes=[axis + added for axis in axes]
    )


def _resize_by_scales(context: Context, call: Call) -> Batched:
    """The scales are an attribute up to opset 8, the second input up to 10, and then the third."""
    position, listed = min(2, len(call.inputs) - 1), call.attribute("scales")
    known = listed or call[position].constant
    added = _added_axes(call, keeps_first=known is not None and known[0] == 1)
    inputs = _inputs(context, call, added)
    if listed:
        return _resized(call, inputs, added, scales=[*[1.0] * added, *listed])
    ones = np.ones(added, np.float32)
    if known is not None:
        inputs[position] = np.concatenate([ones, known])
    elif added:
        inputs[position] = context.builder.concat(ones, inputs[position])
    return _resized(call, inputs, added, axes=None)


def _resize_to_sizes(context: Context, call: Call) -> Batched:
    if call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Decline("the batch size would change its aspect ratio")
    first = call[0].dims[0]
    added = _added_axes(call, keeps_first=first is not None and call.row().dims[0] == first)
    builder, inputs = context.builder, _inputs(context, call, added)
    if (scales := _integer_scales(call)) is not None:
        inputs[2:] = [np.array([*[1] * added, *scales], np.float32)]
    else:
        leading = builder.sizes(inputs[0], 0, added or 1)
        inputs[3] = builder.concat(leading, builder.slice(inputs[3], 0, 0 if added else 1))
    return _resized(call, inputs, added, axes=None)


def _integer_scales(call: Call) -> list[int] | None:
    """The scales, if all are integers. onnxruntime's blocked layouts need constant scales."""
    before, after = fully_fixed(call[0].shape), fully_fixed(call.row().shape)
    if before is None or after is None or 0 in before:
        return None
    scales, rests = np.divmod(after, before)
    return None if rests.any() else scales.tolist()


@rule("STFT")
def stft(context: Context, call: Call) -> list[Batched]:
    return merge_into_sample_axis(context, call, 0)


@rule("DFT")
def dft(context: Context, call: Call) -> list[Batched]:
    x, is_input = call.batched(), context.builder.opset >= 20
    (axis,) = call.integers("axis", 2) or [-2 if is_input else 1]
    layout = 0 if x.axis(axis) else STACKED
    axis, view = x.axis(axis) + (layout is STACKED), context.view(x, layout)
    if is_input:
        return call.emit_batched([view, call.shared(1), axis], layout)
    return call.emit_batched([view, call.shared(1)], layout, axis=axis)
