"""Normalisations, with those that onnxruntime fuses in transformers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.graph.shapes import dims_of
from rebatch.lowering import windows
from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.registry import Fixed, invoke_with_operands, lowering, planned
from rebatch.lowering.tensors import widened


def _has_one_type(call: Call) -> bool:
    return len({value.dtype for value in call.node.inputs if value is not None} - {None}) <= 1


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape([*values.shape, *[1] * (x.dim() - 1 - values.dim())])


def _is_plain_batch_norm(call: Call) -> bool:
    is_training = len(call.node.outputs) > 1 or call.attribute("training_mode")
    return not is_training and _has_one_type(call)


@lowering("BatchNormalization", when=_is_plain_batch_norm)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Fixed,
    variance: Fixed,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    # torch's call has no gradient for the statistics, which need one if the graph computes them.
    if spatial and x.dim() > 1 and not (mean.requires_grad or variance.requires_grad):
        return torch.batch_norm(x, scale, bias, mean, variance, False, 0.0, epsilon, True)
    factor = scale * (variance + epsilon).rsqrt()
    return (x - _by_channel(mean, x)) * _by_channel(factor, x) + _by_channel(bias, x)


@lowering("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, scale.shape[0], scale, bias, epsilon)


@lowering("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    opset: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if opset < 21:  # there was one scale and one bias for each group
        channels = x.shape[1] // num_groups
        scale, bias = (values[:, None].expand(-1, channels).flatten() for values in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@lowering("com.microsoft::GroupNorm")
def fused_group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    x = x.movedim(-1, 1) if channels_last else x
    y = torch.group_norm(x, groups, scale.to(x.dtype), bias.to(x.dtype), epsilon)
    y = F.silu(y) if activation else y
    return y.movedim(1, -1) if channels_last else y


@planned("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def plan_layer_norm(call: Call) -> Code:
    """ONNX broadcasts the scale and the bias, while torch wants them in the normalised shape."""
    if not _has_one_type(call) or call.attribute("stash_type", 1) != 1:
        raise Unsupported
    axis = call.attribute("axis", -1)
    dims, *others = (dims_of(value) for value in call.node.inputs if value is not None)
    fits = dims is not None and None not in dims[axis:] and all(d == dims[axis:] for d in others)
    is_centred = call.node.op_type == "LayerNormalization"
    return invoke_with_operands(call, layer_norm, fits=fits, is_centred=is_centred)


def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    fits: bool,
    is_centred: bool,
    like: Tensor,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if not is_centred:
        y = torch.rms_norm(x, shape, scale if fits else None, epsilon)
    else:
        y = torch.layer_norm(x, shape, scale if fits else None, bias if fits else None, epsilon)
    if not fits:
        y = y * scale if bias is None else torch.addcmul(bias, y, scale)
    if outputs == 1:
        return (y,)
    x, axes = widened(x), list(range(axis % x.dim(), x.dim()))
    mean = x.mean(axes, keepdim=True)
    variance = (x - mean if is_centred else x).square().mean(axes, keepdim=True)
    inverse = (variance + epsilon).rsqrt().to(like.dtype)
    return (y, mean.to(like.dtype), inverse) if is_centred else (y, inverse)


def _leaves_statistics(call: Call) -> bool:
    """The second and third outputs are meant for training, and not every kernel fills them."""
    return not any(value.uses() or value.is_graph_output() for value in call.node.outputs[1:3])


@lowering("com.microsoft::SkipLayerNormalization", when=_leaves_statistics)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, None, None, Tensor]:
    total = x + skip if bias is None else x + skip + bias
    return torch.layer_norm(total, scale.shape, scale, shift, epsilon), None, None, total


@lowering("com.microsoft::SkipSimplifiedLayerNormalization", when=_leaves_statistics)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, None, None, Tensor]:
    total = x + skip if bias is None else x + skip + bias
    return torch.rms_norm(total, scale.shape, scale, epsilon), None, None, total


@lowering("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    if position_ids is None:
        position_ids = torch.arange(ids.shape[1], device=ids.device)
    total = F.embedding(ids, words) + F.embedding(position_ids, positions)
    if segment_ids is not None and segments is not None:
        total = total + F.embedding(segment_ids, segments)
    y = torch.layer_norm(total, scale.shape, scale, bias, epsilon)
    lengths = ids.new_zeros(ids.shape[0]) if mask is None else (mask == 1).sum(1, dtype=ids.dtype)
    return y, lengths, total


@lowering("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / norm.masked_fill(norm == 0, torch.inf)  # zeros stay zeros


@lowering("MeanVarianceNormalization")
def mean_variance_norm(
    x: Tensor,
    *,
    axes: list[int] | None = None,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Tensor:
    axes = axes or [k for k in range(min(x.dim(), 4)) if k != 1 or across_channels]
    x = x - x.mean(axes, keepdim=True)
    return x / x.square().mean(axes, keepdim=True).sqrt() if normalize_variance else x


@lowering("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    pads = [0, 0] * (x.dim() - 2) + [(size - 1) // 2, size // 2]
    total = windows.sums(F.pad(widened(x).square(), pads), 1, size)
    return (x * (bias + alpha / size * total).pow(-beta)).to(x.dtype)
