"""Products of matrices."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering.activations import activated, has_known_activation
from rebatch.lowering.call import Call
from rebatch.lowering.registry import lowering
from rebatch.lowering.tensors import widened


@lowering("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b) if a.is_floating_point() or a.is_cpu else summed_products(a, b)


def summed_products(a: Tensor, b: Tensor) -> Tensor:
    """CUDA has no product of integer matrices, and one in floats would round."""
    if b.dim() == 1:
        return (a * b).sum(-1, dtype=a.dtype)
    # [..., M, K, 1] * [..., 1, K, N], or [K, 1] * [..., K, N]
    return (a.unsqueeze(-1) * (b if a.dim() == 1 else b.unsqueeze(-3))).sum(-2, dtype=a.dtype)


@lowering(
    "Gemm",
    "com.microsoft::FusedGemm",
    when=lambda call: call.takes_floats() and has_known_activation(call),
)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float = 0.0,
    activation_beta: float = 0.0,
) -> Tensor:
    a = a.t() if transA else a
    if transB and alpha == beta == 1 and (c is None or c.dim() == 1):
        y = F.linear(a, b, c)
    elif c is None:
        y = _scaled(torch.mm(a, b.t() if transB else b), alpha)
    else:
        y = torch.addmm(c, a, b.t() if transB else b, alpha=alpha, beta=beta)
    return activated(y, activation, activation_alpha, activation_beta)


@lowering("com.microsoft::FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = _turned(a, transBatchA, transA), _turned(b, transBatchB, transB)
    return _scaled(torch.matmul(a, b), alpha)


def _turned(x: Tensor, has_rows_first: int, is_transposed: int) -> Tensor:
    x = x.movedim(0, -2) if has_rows_first else x
    return x.transpose(-1, -2) if is_transposed and x.dim() > 1 else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _is_plain_einsum(call: Call) -> bool:
    """An implicit output is in alphabetical order, which is ambiguous if the cases are mixed."""
    text = call.attribute("equation")
    return call.takes_floats() and ("->" in text or text in (text.lower(), text.upper()))


@lowering("Einsum", when=_is_plain_einsum)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *operands)


@lowering("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.det(widened(x)).to(x.dtype)
