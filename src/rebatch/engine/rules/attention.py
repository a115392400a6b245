"""Fused attention and rotary embeddings."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import merge_into_sample_axis, reshape
from rebatch.engine.values import Batched, Shared, Value


def _sample_axes(
    context: Context, call: Call, positions: Sequence[int], bias: int
) -> dict[int, int]:
    """The sample axis of each input that gets the batch merged into it.

    The input at `bias` broadcasts to [N, heads, Q, K]. If it is shared and the same for all
    samples, it is left out and still broadcasts.
    """
    merged = dict.fromkeys(positions, 0)
    mask = call.optional(bias)
    if mask is None or (isinstance(mask, Shared) and (mask.rank < 4 or mask.dims[0] == 1)):
        return merged
    mask = views.with_rank(context.builder, mask, 4)
    if call[0].dims[0] != 1:
        samples = context.apply("Gather", context.apply("Shape", call[0]), context.constant([0]))
        shape = context.apply("Concat", samples, context.constant([1, 1, 1]), axis=0)
        mask = context.apply("Expand", mask, shape)
    call.inputs[bias] = mask
    return merged | {bias: 0}


@rule("Attention")
def attention(context: Context, call: Call) -> list[Batched]:
    if call[0].shape is None:  # onnxruntime would guess the results' ranks and rely on them
        raise Decline("the rank of its query is not known")
    return merge_into_sample_axis(
        context, call, _sample_axes(context, call, (0, 1, 2, 4, 5, 6), bias=3)
    )


@rule("LinearAttention")
@rule("LinearAttention", domain=MICROSOFT)
def linear_attention(context: Context, call: Call) -> list[Batched]:
    if call.attribute("state_window"):
        raise Decline("it keeps a window of states")
    return merge_into_sample_axis(context, call, dict.fromkeys(range(6), 0))


def _check_padding_mask(call: Call, index: int) -> None:
    """A mask of rank 1 may pack several lists of N numbers, which merging would interleave."""
    mask = call.optional(index)
    if (
        mask is not None
        and mask.rank == 1
        and (mask.dims[0] is None or mask.dims[0] != call[0].dims[0])
    ):
        raise Decline("its mask packs several values for each sample")
    if mask is not None and mask.rank > 1 and mask.dims[0] == 1 and call[0].dims[0] != 1:
        raise Decline("its mask is broadcast over the samples of a row")


@rule("Attention", domain=MICROSOFT)
def packed_attention(context: Context, call: Call) -> list[Batched]:
    _check_padding_mask(call, 3)
    # `past` and `present` are [2, N, heads, T, size].
    return merge_into_sample_axis(
        context, call, _sample_axes(context, call, (0, 3), bias=5) | {4: 1}, {1: 1}
    )


@rule("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(context: Context, call: Call) -> list[Batched]:
    _check_padding_mask(call, 4)
    if call.optional(9):
        raise Decline("its cache is indexed by beam")
    return merge_into_sample_axis(
        context, call, _sample_axes(context, call, (0, 1, 2, 4, 6, 7), bias=5)
    )


@rule("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(context: Context, call: Call) -> list[Batched]:
    past = call.optional(3)
    if call[0].dims[1] != 1 and past is not None and past.dims[2] != 0:
        raise Decline("with a cache and several new tokens, the kernel takes one sample only")
    changes = {}
    if call.attribute("do_rotary") and call.optional(9):
        _rotate_beforehand(context, call)
        changes = {"do_rotary": None, "rotary_interleaved": None}
    axes = _sample_axes(context, call, (0, 1, 2, 3, 4, 5, 9), bias=10)
    return merge_into_sample_axis(context, call, axes, **changes)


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
            context.apply("Slice", call[0], *(context.constant([n]) for n in (start, end, 2)))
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
        call.inputs[k] = Batched(call[k].shape, call[k].dtype, builder, 0, {0: rotated})
    call.inputs[7:10] = [None] * 3


def _rotary_positions(context: Context, call: Call) -> Value:
    """The positions that the kernel uses. A first prompt counts on from the first that is given."""
    apply, zero, one = context.apply, context.constant(0), context.constant(1)
    tokens = apply("Gather", apply("Shape", call[0]), one)
    steps = apply("Range", zero, tokens, one)
    total = apply("Cast", reshape(context, call[6], []), to=int(ir.DataType.INT64))
    counted = apply("Add", apply("Gather", call[9], context.constant([0]), axis=1), steps)
    given = apply("Gather", call[9], steps, axis=1)
    return apply("Where", apply("Equal", total, tokens), counted, given)


@rule("RotaryEmbedding")
def rotary_embedding(context: Context, call: Call) -> list[Batched]:
    positions = call.optional(3)
    if positions is None:  # the caches are then [N, T, size] themselves
        return merge_into_sample_axis(context, call, {0: 0, 1: 0, 2: 0})
    if not call.is_batched(1, 2):
        return merge_into_sample_axis(context, call, {0: 0, 3: 0})
    caches = [context.apply("Gather", call[k], positions) for k in (1, 2)]
    call.inputs[1:] = caches
    return merge_into_sample_axis(context, call, {0: 0, 1: 0, 2: 0})


@rule("RotaryEmbedding", domain=MICROSOFT)
def offset_rotary_embedding(context: Context, call: Call) -> list[Batched]:
    x, positions = call[0], call[1]
    if positions.rank == 2:
        return merge_into_sample_axis(context, call, {0: 0, 1: 0})
    if call.is_batched(1):  # one number, the first token's position, which must become [N, T]
        samples, tokens = x.fixed[0], x.fixed[-2]
        offsets = context.constant(np.broadcast_to(np.arange(tokens), (samples, tokens)).copy())
        call.inputs[1] = context.apply("Add", positions, offsets)
        return merge_into_sample_axis(context, call, {0: 0, 1: 0})
    return merge_into_sample_axis(context, call, {0: 0})
