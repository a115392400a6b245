"""Fused attention and rotary embeddings."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import batch_inputs, input_views, merge_into_sample_axis, reshape
from rebatch.engine.values import Batched, Shared, Value


def _bias_by_sample(context: Context, call: Call, index: int) -> list[int]:
    """Give the input at `index`, which broadcasts to [N, heads, Q, K], all its samples.

    Returns its position, if the batch is to be merged into it. A bias that is shared and the same
    for all samples is left alone, and still broadcasts.
    """
    mask = call.optional(index)
    if mask is None or (isinstance(mask, Shared) and (mask.rank < 4 or mask.dims[0] == 1)):
        return []
    mask = views.with_rank(context.builder, mask, 4)
    if call[0].dims[0] != 1:
        samples = context.apply("Gather", context.apply("Shape", call[0]), [0])
        mask = context.apply("Expand", mask, context.apply("Concat", samples, [1, 1, 1], axis=0))
    call.inputs[index] = mask
    return [index]


@rule("Attention")
def attention(context: Context, call: Call) -> list[Batched]:
    if call[0].shape is None:  # onnxruntime would guess the results' ranks and rely on them
        raise Decline("the rank of its query is not known")
    bias = _bias_by_sample(context, call, 3)
    return merge_into_sample_axis(context, call, 0, 1, 2, 4, 5, 6, *bias)


@rule("LinearAttention")
@rule("LinearAttention", domain=MICROSOFT)
def linear_attention(context: Context, call: Call) -> list[Batched]:
    if call.attribute("state_window"):
        raise Decline("it keeps a window of states")
    return merge_into_sample_axis(context, call, *range(6))


def _check_padding_mask(call: Call, index: int) -> None:
    """A mask of rank 1 may pack several lists of N numbers, which merging would interleave."""
    if (mask := call.optional(index)) is None:
        return
    if mask.rank == 1 and (mask.dims[0] is None or mask.dims[0] != call[0].dims[0]):
        raise Decline("its mask packs several values for each sample")
    if mask.rank > 1 and mask.dims[0] == 1 and call[0].dims[0] != 1:
        raise Decline("its mask is broadcast over the samples of a row")


@rule("Attention", domain=MICROSOFT)
def packed_attention(context: Context, call: Call) -> list[Value]:
    _check_padding_mask(call, 3)
    by_sample = dict.fromkeys([0, 3, *_bias_by_sample(context, call, 5)], 0)
    # `past` and `present` are [2, N, heads, T, size].
    return call.results(call.emit(input_views(context, call, by_sample | {4: 1})), [0, 1])


@rule("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(context: Context, call: Call) -> list[Batched]:
    _check_padding_mask(call, 4)
    if call.optional(9):
        raise Decline("its cache is indexed by beam")
    bias = _bias_by_sample(context, call, 5)
    return merge_into_sample_axis(context, call, 0, 1, 2, 4, 6, 7, *bias)


@rule("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(context: Context, call: Call) -> list[Batched]:
    past = call.optional(3)
    if call[0].dims[1] != 1 and past is not None and past.dims[2] != 0:
        raise Decline("with a cache and several new tokens, the kernel takes one sample only")
    changes = {}
    if call.attribute("do_rotary") and call.optional(9):
        _rotate_beforehand(context, call)
        changes = {"do_rotary": None, "rotary_interleaved": None}
    by_sample = [0, 1, 2, 3, 4, 5, 9, *_bias_by_sample(context, call, 10)]
    return batch_inputs(context, call, by_sample, 0, **changes)


def _rotate_beforehand(context: Context, call: Call) -> None:
    """Replace the query and the key with rotated ones, and drop the inputs that rotate them.

    On a first prompt the CPU kernel would give all samples the positions of the first.
    """
    builder, width, pairs = context.builder, call[0].dims[2], call[7].dims[1]
    if call[0].dims[0] != 1 or width is None or pairs is None or any(call.inputs[12:]):
        raise Decline("on a first prompt, the kernel reads the position of one sample only")
    heads = [call.attribute("num_heads"), *[call.attribute("kv_num_heads")] * 2]
    if call.optional(1) is None:  # the query holds the key and the value too
        edges = np.cumsum([0, *heads]) * (width // sum(heads))
        call.inputs[:3] = [
            context.apply("Slice", call[0], [start], [end], [2])
            for start, end in itertools.pairwise(edges)
        ]
    positions = context.view(_rotary_positions(context, call), 0)
    for k in (0, 1):
        attributes = {
            "num_heads": heads[k],
            "rotary_embedding_dim": 2 * pairs,
            "interleaved": call.attribute("rotary_interleaved", 0),
        }
        inputs = [context.view(call[k], 0), positions, call.shared(7), call.shared(8)]
        (rotated,) = builder.node("RotaryEmbedding", inputs, attributes, domain=MICROSOFT).outputs
        call.inputs[k] = call[k].batched(builder, rotated, 0)
    call.inputs[7:10] = [None] * 3


def _rotary_positions(context: Context, call: Call) -> Value:
    """The positions that the kernel uses. A first prompt counts on from the first that is given."""
    apply = context.apply
    tokens = apply("Gather", apply("Shape", call[0]), 1)
    steps = apply("Range", 0, tokens, 1)
    total = context.cast(reshape(context, call[6], []), ir.DataType.INT64)
    counted = apply("Add", apply("Gather", call[9], [0], axis=1), steps)
    given = apply("Gather", call[9], steps, axis=1)
    return apply("Where", apply("Equal", total, tokens), counted, given)


@rule("RotaryEmbedding")
def rotary_embedding(context: Context, call: Call) -> list[Batched]:
    if positions := call.optional(3):
        if not call.is_batched(1, 2):
            return merge_into_sample_axis(context, call, 0, 3)
        call.inputs[1:] = [context.apply("Gather", call[k], positions) for k in (1, 2)]
    # Without positions the caches are [N, T, size] themselves.
    return merge_into_sample_axis(context, call, 0, 1, 2)


@rule("RotaryEmbedding", domain=MICROSOFT)
def offset_rotary_embedding(context: Context, call: Call) -> list[Batched]:
    x, positions = call[0], call[1]
    if positions.rank != 2:  # one number, the first token's position
        if not call.is_batched(1):
            return merge_into_sample_axis(context, call, 0)
        samples, tokens = x.fixed[0], x.fixed[-2]
        offsets = context.constant(np.tile(np.arange(tokens), (samples, 1)))
        call.inputs[1] = context.apply("Add", positions, offsets)  # [N, T]
    return merge_into_sample_axis(context, call, 0, 1)
