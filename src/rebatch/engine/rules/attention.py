"""Fused attention and rotary embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rebatch.engine import views
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import merge_into_sample_axis
from rebatch.engine.values import Batched, Shared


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
    return merge_into_sample_axis(
        context, call, _sample_axes(context, call, (0, 1, 2, 3, 4, 5, 9), bias=10)
    )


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
