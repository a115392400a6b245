"""onnxruntime's fused operators, and those that `patterns` puts together."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering.registry import lowering


@lowering("com.microsoft::Gelu", "com.microsoft::BiasGelu")
def biased_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return F.gelu(x if bias is None else x + bias)


@lowering("com.microsoft::FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return F.gelu(x if bias is None else x + bias, approximate="tanh")


@lowering("com.microsoft::QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return F.silu(x) if alpha == 1 else x * (alpha * x).sigmoid()


@lowering("com.microsoft::BiasSplitGelu")
def gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    passed, gate = (x + bias).chunk(2, -1)
    return passed * F.gelu(gate)


@lowering("com.microsoft::BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@lowering("com.microsoft::BiasSoftmax")
def bias_softmax(x: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    """All axes from `axis` on count as one. The bias's rows are repeated in runs, or in turn."""
    size = x.flatten(axis).shape[-1]
    rows = bias.reshape(-1, size)
    if is_inner_broadcast:
        total = x.reshape(rows.shape[0], -1, size) + rows[:, None]
    else:
        total = x.reshape(-1, rows.shape[0], size) + rows
    return total.softmax(-1).reshape_as(x)


@lowering("rebatch::Linear")
def linear(x: Tensor, matrix: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, matrix.t(), bias)


@lowering("rebatch::LayerNorm")
def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, shape: list[int], epsilon: float
) -> Tensor:
    return F.layer_norm(x, shape, weight, bias, epsilon)


@lowering("rebatch::RMSNorm")
def rms_norm(x: Tensor, weight: Tensor | None, *, shape: list[int], epsilon: float) -> Tensor:
    return F.rms_norm(x, shape, weight, epsilon)
