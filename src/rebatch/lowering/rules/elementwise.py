"""Operators that compute each element from the same element of their operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.graph.shapes import fixed_shape_of
from rebatch.lowering import tensors
from rebatch.lowering.call import Call, Code
from rebatch.lowering.registry import Fixed, Scalar, lowering, planned

_SPELLED_ALIKE = (
    *("Abs", "Neg", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Ceil", "Floor", "Round", "IsNaN"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    *("Tanh", "Relu", "Sigmoid", "Add", "Sub", "Mul", "Where"),
)
_DIRECT: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SPELLED_ALIKE},
    **{"Equal": torch.eq, "Less": torch.lt, "Greater": torch.gt},
    **{"LessOrEqual": torch.le, "GreaterOrEqual": torch.ge},
    **{"And": torch.logical_and, "Or": torch.logical_or},
    **{"Xor": torch.logical_xor, "Not": torch.logical_not},
    **{"BitwiseAnd": torch.bitwise_and, "BitwiseOr": torch.bitwise_or},
    **{"BitwiseXor": torch.bitwise_xor, "BitwiseNot": torch.bitwise_not},
    **{"HardSwish": F.hardswish, "Mish": F.mish, "Softsign": F.softsign},
}
_VARIADIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Sum": torch.add,
    "Mean": torch.add,
}


@planned(*_DIRECT)
def plan_direct(call: Call) -> Code:
    return call.invoke(_DIRECT[call.node.op_type], *map(call.tensor, range(len(call.node.inputs))))


@lowering(*_VARIADIC)
def variadic(*operands: Tensor, operator: str) -> Tensor:
    result = operands[0]
    for operand in operands[1:]:
        result = _VARIADIC[operator](result, operand)
    return result / len(operands) if operator == "Mean" else result


@lowering("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b) if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@lowering("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@planned("Pow")
def plan_power(call: Call) -> Code:
    """torch is faster with a number as the exponent, but refuses a negative one on integers."""
    dtype = call.node.outputs[0].dtype
    is_plain = dtype is not None and dtype.is_floating_point() and call.constant(1) is not None
    return call.invoke(power, call.tensor(0), call.scalar(1) if is_plain else call.tensor(1))


def power(base: Tensor, exponent: Scalar) -> Tensor:
    if not isinstance(exponent, Tensor):
        return torch.pow(base, exponent)
    if exponent.is_floating_point() and not base.is_floating_point():
        exponent = exponent.double()  # a float32 would not hold all the digits of the result
        return torch.pow(base.double(), exponent).to(base.dtype)
    return torch.pow(base, exponent).to(base.dtype)


@lowering("BitShift")
def shift(x: Tensor, bits: Tensor, *, direction: str) -> Tensor:
    return x << bits if direction == "LEFT" else x >> bits


@lowering("Sign")
def sign(x: Tensor) -> Tensor:
    """torch gives 0 for NaN."""
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()


@lowering("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative:
        return x.isinf() if detect_positive else x.isneginf()
    return x.isposinf() if detect_positive else torch.zeros_like(x, dtype=torch.bool)


@lowering("Cast", types=tensors.WIDE_UNSIGNED)
def cast(x: Tensor, *, to: int, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only the 8-bit floats, which torch cannot saturate."""
    return x.to(tensors.torch_type(to, like))


@lowering("CastLike", types=tensors.WIDE_UNSIGNED)
def cast_like(x: Tensor, target: Fixed, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(target.dtype)


@lowering("Clip")
def clip(x: Tensor, min: Scalar | None = None, max: Scalar | None = None) -> Tensor:
    """A bound that is left out is the type's limit, so an infinity becomes finite."""
    limits = tensors.limits(x.dtype)
    low, high = _bound(min, limits.min, x), _bound(max, limits.max, x)
    if isinstance(low, Tensor) == isinstance(high, Tensor):
        return x.clamp(low, high)
    return x.clamp(min=low).clamp(max=high)


def _bound(bound: Scalar | None, limit: float, x: Tensor) -> Any:
    if isinstance(bound, Tensor):
        return bound.reshape(())
    return limit if bound is None else tensors.within(bound, x.dtype)


@lowering("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@planned("PRelu")
def plan_prelu(call: Call) -> Code:
    """torch's own kernel takes floats, with one slope or one for each place along axis 1."""
    dims, slopes = call.dims(0), fixed_shape_of(call.value(1))
    dtype, is_direct = call.node.outputs[0].dtype, False
    if dims is not None and slopes is not None and dtype is not None and dtype.is_floating_point():
        axes = enumerate(slopes, len(dims) - len(slopes))
        is_direct = all(k >= 0 and (n == 1 or (k == 1 and n == dims[1])) for k, n in axes)
    return call.invoke(channel_prelu if is_direct else prelu, call.tensor(0), call.tensor(1))


def channel_prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.prelu(x, slope.reshape(-1))


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@lowering("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@lowering("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.celu(x, alpha)


@lowering("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return torch.ops.aten.elu.default(x, alpha, gamma)


@lowering("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@lowering("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@lowering("SwiGLU")
def swish_gated(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * x


@lowering("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if abs(alpha - 1 / 6) < 1e-8 and beta == 0.5:  # a sixth, rounded to float32
        return F.hardsigmoid(x)
    return (alpha * x + beta).clamp(0, 1)


@lowering("Softplus")
def softplus(x: Tensor) -> Tensor:
    """torch's default returns `x` itself from 20 on, which is too early for float64."""
    return F.softplus(x, threshold=40)


@lowering("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """NaN becomes 0, whereas `torch.threshold` keeps it."""
    return torch.where(x > alpha, x, 0)


@lowering("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)
