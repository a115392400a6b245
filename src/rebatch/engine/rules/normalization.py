"""Normalisations. Their statistics are taken within a row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import (
    affine,
    expand_like,
    merge_into_sample_axis,
    per_channel,
    reshape,
)
from rebatch.engine.rules.reduction import over_trailing_axes
from rebatch.engine.values import Batched, Value


def _without_affine(context: Context, call: Call, shape: Sequence[int]) -> list[Value]:
    """The operator with a scale of 1 and a bias of 0, for when those differ between rows."""
    neutral = [np.ones(shape), np.zeros(shape)][: len(call.inputs) - 1]
    inputs = [call[0], *(context.constant(array, call[1].type) for array in neutral)]
    node = call.node
    return context.apply_all(node.op_type, inputs, dict(node.attributes), len(node.outputs))


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(context: Context, call: Call) -> Sequence[Value]:
    x, axis = call[0], call.attribute("axis", -1)
    weights = [value for value in call.inputs[1:] if value is not None]
    # A scale may also span axes ahead of `axis`, into which the batch must not be merged.
    is_wide = x.shape and any(
        v.shape and set(v.shape[: axis - x.rank if axis >= 0 else axis]) - {1} for v in weights
    )
    if not call.is_batched(1, 2) and not is_wide:
        return over_trailing_axes(context, call, axis)
    y, *statistics = _without_affine(context, call, x.fixed[axis:])
    return [affine(context, y, call[1], call.optional(2)), *statistics]


@rule("InstanceNormalization", "GroupNormalization")
def instance_norm(context: Context, call: Call) -> Results:
    if not call.is_batched(1, 2):
        return merge_into_sample_axis(context, call, 0)
    x = call[0]
    if call[1].fixed != x.dims[1:2]:
        raise Decline("it has a scale for each group and row")
    (y,) = _without_affine(context, call, call[1].fixed)
    return affine(context, y, per_channel(context, call[1], x), per_channel(context, call[2], x))


@rule("BatchNormalization")
def batch_norm(context: Context, call: Call) -> Sequence[Value]:
    apply, x = context.apply, call[0]
    training = call.attribute("training_mode") or len(call.node.outputs) > 1
    if not training and not call.is_batched(1, 2, 3, 4):
        return merge_into_sample_axis(context, call, 0)
    if not call.attribute("spatial", 1) or any(call[k].type != x.type for k in range(1, 5)):
        raise Decline("its statistics are not by channel, or are of another type")
    scale, bias, mean, variance = (per_channel(context, call[k], x) for k in range(1, 5))
    running = []
    if training:
        # Merging the batch into the samples would take these statistics over all rows.
        others = [axis for axis in range(x.rank) if axis != 1]
        mean = apply("ReduceMean", x, axes=others)
        centred = apply("Sub", x, mean)
        variance = apply("ReduceMean", apply("Mul", centred, centred), axes=others)
        momentum = call.attribute("momentum", 0.9)
        kept, added = (context.constant(share, x.type) for share in (momentum, 1 - momentum))
        for old, new in ((call[3], mean), (call[4], variance)):
            update = apply("Mul", reshape(context, new, [-1]), added)
            running.append(affine(context, old, kept, update))
    epsilon = context.constant(call.attribute("epsilon", 1e-5), x.type)
    factor = apply("Div", scale, apply("Sqrt", apply("Add", variance, epsilon)))
    return [affine(context, apply("Sub", x, mean), factor, bias), *running]


@rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(context: Context, call: Call) -> list[Batched]:
    x, skip = call[0], call[1]
    if skip.rank != x.rank or (skip.dims[0] == 1 and x.dims[0] != 1):
        call.inputs[1] = expand_like(context, skip, x)
    return merge_into_sample_axis(context, call, 0, 1)


@rule("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(context: Context, call: Call) -> list[Batched]:
    by_sample = [0, 1, 7]
    if call.op_type == "EmbedLayerNormalization" and call.optional(8):
        call.inputs[8] = expand_like(context, call[8], call[0])
        by_sample.append(8)
    return merge_into_sample_axis(context, call, *by_sample)
