"""Operators that draw from torch's generator.

A node with a `seed` stays in onnxruntime, where it gives the numbers that it always gave. So does
Bernoulli: onnxruntime draws a 1 with the chance 1 - p, so no lowering could agree with it and ONNX.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rebatch.lowering import tensors
from rebatch.lowering.call import Call
from rebatch.lowering.registry import Fixed, Number, Scalar, lowering


def _has_no_seed(call: Call) -> bool:
    return "seed" not in call.node.attributes


@lowering(
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", when=_has_no_seed
)
def draw(
    x: Fixed | None = None,
    *,
    operator: str,
    like: Tensor,
    shape: list[int] | None = None,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    low: float = 0.0,
    high: float = 1.0,
) -> Tensor:
    kind = x.dtype if x is not None and not dtype else tensors.torch_type(dtype or 1, like)
    blank = like.new_empty((shape or []) if x is None else x.shape, dtype=kind)
    if operator.startswith("RandomNormal"):
        noise, offset, factor = torch.randn_like(blank), mean, scale
    else:
        noise, offset, factor = torch.rand_like(blank), low, high - low
    return noise if (offset, factor) == (0, 1) else noise * factor + offset


@lowering("Multinomial", when=_has_no_seed)
def multinomial(logits: Tensor, *, like: Tensor, dtype: int = 6, sample_size: int = 1) -> Tensor:
    classes = torch.multinomial(logits.softmax(-1), sample_size, replacement=True)
    return classes.to(tensors.torch_type(dtype, like))


def _needs_no_seed(call: Call) -> bool:
    training = call.constant(2)
    return _has_no_seed(call) or call.value(2) is None or (training is not None and not training)


@lowering("Dropout", when=_needs_no_seed)
def dropout(
    x: Tensor,
    ratio: Scalar = 0.5,
    training: Number = False,
    *,
    opset: int,
    outputs: int,
    seed: int = 0,
) -> tuple[Tensor, ...]:
    """The file says whether it is training, so `module.train()` changes nothing."""
    if training:
        mask = torch.rand_like(x, dtype=torch.float32) >= ratio
        x = x * mask / (1 - ratio)
    elif outputs > 1:  # onnxruntime's mask is all zeros before opset 12
        mask = torch.full_like(x, int(opset >= 12), dtype=torch.bool if opset >= 10 else x.dtype)
    return (x, mask) if outputs > 1 else (x,)
