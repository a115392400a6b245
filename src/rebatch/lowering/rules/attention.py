"""Attention and rotary embeddings. Inside, all tensors are [samples, heads, tokens, size]."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering import sizes
from rebatch.lowering.call import Call
from rebatch.lowering.registry import Fixed, lowering

_HUGE = 1e38


def _heads(x: Tensor, count: int) -> Tensor:
    """[N, T, heads * size] -> [N, heads, T, size]"""
    return x if x.dim() == 4 else x.unflatten(2, (count, x.shape[2] // count)).transpose(1, 2)


def _joined(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else torch.cat([past, new], 2)


def _places(x: Tensor) -> Tensor:
    return torch.arange(x.shape[2], device=x.device)


def _hiding(bias: Tensor | None, seen: Tensor, q: Tensor, fill: float = -math.inf) -> Tensor:
    """The bias, or zero, with `fill` for the keys that are not seen."""
    filled = q.new_full((), fill, dtype=torch.float64).to(q.dtype)
    return torch.where(seen, 0 if bias is None else bias, filled)


def _repeated(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values with a head for each of the query's."""
    groups = int(q.shape[1] // x.shape[1])
    return x if groups == 1 else x.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2)


def _attended(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool = False
) -> Tensor:
    """A query from which minus infinity hides all keys gets zeros."""
    if bias is None and not q.is_cuda:
        # Without a mask, the CPU's kernel turns a short row of NaN into zeros.
        bias = _hiding(None, _places(k) <= _places(q)[:, None], q) if causal else q.new_zeros(1, 1)
        causal = False
    elif bias is not None:
        # CUDA's kernel multiplies by log2(e), which would make the lowest number infinite.
        bias = bias if bias.dtype == torch.float16 else bias.where(bias > -_HUGE, bias / 2)
        bias = bias[(None,) * (4 - bias.dim())]
    return F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale)


def _stages(
    q: Tensor, k: Tensor, bias: Tensor | None, scale: float | None, softcap: float
) -> list[Tensor]:
    """The scores, then capped, then with the bias, and the weights that they give."""
    scores = q @ k.transpose(2, 3) * (scale or int(q.shape[3]) ** -0.5)
    capped = softcap * (scores / softcap).tanh() if softcap > 0 else scores
    biased = capped if bias is None else capped + bias
    blind = (biased <= torch.finfo(q.dtype).min).all(-1, keepdim=True)
    return [scores, capped, biased, biased.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)]


@lowering("rebatch::Attention")
def softmax_of_products(
    q: Tensor, columns: Tensor, v: Tensor, bias: Tensor | None, *, scale: float
) -> Tensor:
    """Softmax(q @ columns * scale + bias) @ v, for three tensors of rank 3 or 4."""
    if q.dim() == 3:  # the fused kernels take only rank 4
        return softmax_of_products(q[None], columns[None], v[None], bias, scale=scale)[0]
    if bias is None:
        return _attended(q, columns.transpose(2, 3), v, None, scale)
    # Softmax gives NaN for a query that sees no key, and torch's attention gives zeros.
    nan_if_blind = bias.detach().softmax(-1).sum(-1, keepdim=True) * 0
    q = torch.broadcast_tensors(q, nan_if_blind)[0]
    return _attended(q, columns.transpose(2, 3), v, bias, scale) + nan_if_blind


def _has_plain_mask(call: Call) -> bool:
    mask, q = call.value(3), call.value(0)
    return mask is None or (q is not None and mask.dtype in (ir.DataType.BOOL, q.dtype))


@lowering("Attention", when=_has_plain_mask)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lengths: Tensor | None,
    *,
    outputs: int,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor | None, ...]:
    q = _heads(query, q_num_heads)
    key = _after(past_key, _heads(key, kv_num_heads))
    value = _after(past_value, _heads(value, kv_num_heads))
    k, v, bias = _repeated(key, q), _repeated(value, q), None
    lowest = torch.finfo(q.dtype).min  # onnxruntime hides with this, and takes it for infinite
    if mask is not None:
        bias = _hiding(None, mask, q, lowest) if mask.dtype == torch.bool else mask
        bias = F.pad(bias, [0, k.shape[2] - bias.shape[-1]], value=lowest)
    is_fused = outputs < 4 and softcap <= 0
    is_triangle = bool(is_causal) and is_fused and left_window_size < 0
    is_triangle = is_triangle and mask is None and past_key is None and lengths is None
    offset: Any = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        lengths = lengths[..., None, None, None]
        bias, offset = _hiding(bias, _places(k) < lengths, q, lowest), lengths - q.shape[2]
    right = 0 if is_causal else right_window_size
    if max(left_window_size, right) >= 0 and not is_triangle:
        ahead = _places(k) - (_places(q)[:, None] + offset)
        if right >= 0:
            bias = _hiding(bias, ahead <= right, q, lowest)
        if left_window_size >= 0:
            bias = _hiding(bias, ahead >= -left_window_size, q, lowest)
    if is_fused:
        bias = None if bias is None else bias.masked_fill(bias == lowest, -math.inf)
        y, shown = _attended(q, k, v, bias, scale, is_triangle), None
    else:
        stages = _stages(q, k, bias, scale, softcap)
        y, shown = stages[3] @ v, stages[qk_matmul_output_mode]
    return _joined(y) if query.dim() == 3 else y, key, value, shown


def _unpadded(padding: Tensor, k: Tensor) -> Tensor:
    """A mask of rank 1 lists where each sample ends, and then perhaps where each starts."""
    if padding.dim() > 1:
        return (padding.unsqueeze(1) if padding.dim() == 2 else padding).unsqueeze(1) > 0
    count, padding = k.shape[0], padding[..., None, None, None]
    seen = _places(k) < padding[:count]
    return seen & (_places(k) >= padding[count:]) if padding.shape[0] == 2 * count else seen


def _padded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: Tensor | None,
    bias: Tensor | None,
    past: int,
    is_causal: int,
    scale: float,
    fill: float,
) -> Tensor:
    """onnxruntime's own operators hide a key with a finite `fill`, so some key is always seen."""
    mask = None if padding is None else _hiding(None, _unpadded(padding, k), q, fill)
    if is_causal:  # the last query sees all keys, even if there are more of them than queries
        places = _places(q)[:, None]
        mask = _hiding(mask, (_places(k) <= places + past) | (places == q.shape[2] - 1), q)
    if mask is not None:
        bias = mask if bias is None else bias + mask
    return _joined(_attended(q, k, v, bias, scale or None))


def _is_plain_packed(call: Call) -> bool:
    is_special = call.attribute("do_rotary") or call.attribute("past_present_share_buffer")
    return not is_special and (not call.value(3) or call.rank(3) in (1, 2, 3))


@lowering("com.microsoft::Attention", when=_is_plain_packed)
def packed_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    outputs: int,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Tensor, ...]:
    packed = F.linear(x, weights.t(), bias)
    parts = packed.split(qkv_hidden_sizes, 2) if qkv_hidden_sizes else packed.chunk(3, 2)
    q, k, v = (_heads(part, num_heads) for part in parts)
    cached = 0 if past is None else past.shape[3]
    if past is not None:
        k, v = _after(past[0], k), _after(past[1], v)
    y = _padded_attention(
        q, k, v, padding, attention_bias, cached, unidirectional, scale, mask_filter_value
    )
    return (y, torch.stack([k, v])) if outputs > 1 else (y,)


def _is_plain_multi_head(call: Call) -> bool:
    """Keys that are split into heads already are a cache, to which the kernel adds nothing."""
    ranks = [call.rank(index) for index in range(3)]
    is_cached = ranks == [3, 4, 4] and not any(map(call.value, (3, 6, 7)))
    is_cached = is_cached and len(call.node.outputs) == 1
    return (ranks == [3, 3, 3] or is_cached) and len(call.node.outputs) < 4


@lowering("com.microsoft::MultiHeadAttention", when=_is_plain_multi_head)
def multi_head_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    attention_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, ...]:
    if bias is not None:
        size = q.shape[2]
        q, k, v = q + bias[:size], k + bias[size : 2 * size], v + bias[2 * size :]
    q, k, v = (_heads(part, num_heads) for part in (q, k, v))
    k, v = _after(past_key, k), _after(past_value, v)
    cached = 0 if past_key is None else past_key.shape[2]
    y = _padded_attention(
        q, k, v, padding, attention_bias, cached, unidirectional, scale, mask_filter_value
    )
    return y, k, v


def _is_plain_grouped(call: Call) -> bool:
    """The size of the new cache is an input, which must not have to be read from the device."""
    is_special = call.attribute("smooth_softmax", 0) == 1 or call.attribute("qk_output")
    return call.is_on_host(6) and not is_special and len(call.node.outputs) < 4


@lowering("com.microsoft::GroupQueryAttention", when=_is_plain_grouped)
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total: int,
    cos: Fixed | None,
    sin: Fixed | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> tuple[Tensor, ...]:
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = _heads(q, sum(counts)).split(counts, 1)
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    last = last_places.long().reshape(-1, 1, 1, 1)
    start = (last + 1 - q.shape[2]).clamp(min=0)  # a first prompt may end in padding
    places = start + _places(q)[:, None]  # [N, 1, T, 1]
    if do_rotary and cos is not None and sin is not None:
        angles = cos[places.squeeze((1, 3))], sin[places.squeeze((1, 3))]
        q, k = (_rotated(x, *angles, rotary_interleaved) for x in (q, k))
    length = total if past_key is None else sizes.most(total, past_key.shape[2])
    key, value = _cache(past_key, k, places, length), _cache(past_value, v, places, length)
    seen = _places(key) <= torch.minimum(places, last)
    if local_window_size >= 0:
        seen = seen & (_places(key) > places - local_window_size)
    k, v, bias = _repeated(key, q), _repeated(value, q), _hiding(None, seen, q)
    if softcap > 0:
        y = _stages(q, k, bias, scale, softcap)[3] @ v
    else:
        y = _attended(q, k, v, bias, scale or None)
    return _joined(y), key, value


def _cache(past: Tensor | None, new: Tensor, places: Tensor, length: int) -> Tensor:
    """The past up to the new tokens' places, then these, and then zeros."""
    past = new[..., :0, :] if past is None else past
    whole = F.pad(past, [0, 0, 0, length - past.shape[2]])
    whole = whole.where(_places(whole)[:, None] < places[..., :1, :], 0)
    return whole.scatter(2, places.expand_as(new), new)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """The angles are [N, T, pairs], and the elements beyond those pairs stay as they are."""
    size, cos, sin = 2 * cos.shape[2], cos.unsqueeze(1), sin.unsqueeze(1)
    turned = x[..., :size]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, 3)
    halves = [a * cos - b * sin, a * sin + b * cos]
    parts = [torch.stack(halves, 4).flatten(3)] if interleaved else halves
    return torch.cat([*parts, x[..., size:]], 3)


@lowering("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Fixed,
    sin: Fixed,
    positions: Tensor | None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if positions is not None:  # unlike an index, an embedding refuses a negative position
        cos, sin = F.embedding(positions, cos), F.embedding(positions, sin)
    if rotary_embedding_dim:
        cos, sin = cos[..., : rotary_embedding_dim // 2], sin[..., : rotary_embedding_dim // 2]
    count = x.shape[1] if x.dim() == 4 else num_heads or x.shape[2] // (2 * cos.shape[2])
    y = _rotated(_heads(x, count), cos, sin, interleaved)
    return _joined(y) if x.dim() == 3 else y


def _is_plain_rotary(call: Call) -> bool:
    return not call.attribute("is_packed_batching") and call.attribute("scale", 1.0) == 1


@lowering("com.microsoft::RotaryEmbedding", when=_is_plain_rotary)
def rotary_from_offset(
    x: Tensor,
    positions: Tensor,
    cos: Fixed,
    sin: Fixed,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if positions.dim() < 2:  # the position of the first token
        positions = positions + torch.arange(x.shape[-2], device=x.device)[None]
    return rotary_embedding(
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )
