"""Quantised operators. Integer sums are formed in float64, which is exact and which CUDA has."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.errors import UsageError
from rebatch.lowering import tensors
from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.registry import Fixed, invoke_with_operands, lowering, planned
from rebatch.lowering.rules.convolution import convolve
from rebatch.lowering.tensors import widened
from rebatch.runtime.arrays import Array

_T = ir.DataType
LEVELS = {
    **{_T.UINT8: [0, 255], _T.INT8: [-128, 127]},
    **{_T.UINT16: [0, 65535], _T.INT16: [-32768, 32767]},
}
_PACKED = (_T.INT4, _T.UINT4, _T.INT2, _T.UINT2)  # torch lacks them, so they are widened once
_DIVIDES_IN_SCALE_TYPE = 23


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point in a shape that broadcasts against `x`."""
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if not parameter.dim():
        return parameter
    if not -x.dim() <= axis < x.dim():  # a single number needs no axis, so the default may be off
        return parameter.reshape(())
    return parameter.reshape([-1] + [1] * (x.dim() - 1 - axis % x.dim()))


def _refuse_gradient(x: Tensor) -> None:
    """Integers carry no gradient, so there is no backward pass in which to fail later."""
    if x.requires_grad and torch.is_grad_enabled():
        raise UsageError(
            "No gradient can pass through the model's integer arithmetic. Call the module under "
            "torch.no_grad(), or make it from a model that is not quantised."
        )


def _rounded(x: Tensor) -> Tensor:
    """The gradient passes straight through. Both sums are exact for a finite `x`."""
    return x + (x.round() - x).detach() if x.requires_grad else x.round()


def _levels(quotient: Tensor, zero: Tensor | None, bounds: list[int]) -> Tensor:
    """As floats. onnxruntime gives NaN the lowest level."""
    levels = _rounded(quotient.nan_to_num(-torch.inf))
    return (levels if zero is None else levels + zero).clamp(*bounds)


@planned("QuantizeLinear", "com.microsoft::QuantizeLinear", types=LEVELS)
def plan_quantize(call: Call) -> Code:
    dtype, scale = call.node.outputs[0].dtype, call.value(1)
    if dtype not in LEVELS or scale is None or scale.dtype is None:
        raise Unsupported
    is_new = not call.node.domain and call.opset >= _DIVIDES_IN_SCALE_TYPE
    precision = call.attribute("precision") or scale.dtype if is_new else _T.FLOAT
    if precision not in (_T.FLOAT, _T.FLOAT16):
        raise Unsupported
    given = {"precision": int(precision), "output_dtype": int(dtype), "bounds": LEVELS[dtype]}
    return invoke_with_operands(call, quantize, **given)


def quantize(
    x: Tensor,
    scale: Fixed,
    zero: Fixed | None,
    *,
    bounds: list[int],
    output_dtype: int,
    precision: int,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
) -> Tensor:
    _refuse_gradient(x)
    kind = torch.float32 if precision == 1 else torch.float16
    quotient = x.to(kind) / _spread(scale.to(kind), x, axis, block_size)
    zero = None if zero is None else _spread(zero.float(), x, axis, block_size)
    return _levels(quotient.float(), zero, bounds).to(tensors.torch_type(output_dtype, x))


@planned("DequantizeLinear", "com.microsoft::DequantizeLinear", types=(*tensors.TYPES, *_PACKED))
def plan_dequantize(call: Call) -> Code:
    packed = [k for k in (0, 2) if (value := call.value(k)) and value.dtype in _PACKED]
    arrays = {k: array for k in packed if (array := call.constant(k)) is not None}
    if len(arrays) < len(packed):
        raise Unsupported
    x, zero = (
        call.weight("levels", arrays[k].astype(np.int8)) if k in arrays else call.tensor(k, False)
        for k in (0, 2)
    )
    settings = call.attribute("axis", 1), call.attribute("block_size", 0)
    dtype = call.attribute("output_dtype", 0)
    return call.invoke(dequantize, x, call.tensor(1, False), zero, *settings, dtype, call.like)


def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int, dtype: int, like: Tensor
) -> Tensor:
    steps = x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block)
    y = steps * _spread(widened(scale), x, axis, block)
    return y.to(tensors.torch_type(dtype, like) if dtype else scale.dtype)


@lowering("rebatch::RoundTrip", types=LEVELS)
def round_trip(
    x: Tensor,
    scale: Fixed,
    zero: Fixed | None,
    *,
    bounds: list[int],
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    """Quantise and dequantise. Within the range of the levels, the gradient passes unchanged."""
    scale = _spread(widened(scale), x, axis, block_size)
    zero = None if zero is None else _spread(zero.float(), x, axis, block_size)
    levels = _levels(widened(x) / scale, zero, bounds)
    return ((levels if zero is None else levels - zero) * scale).to(x.dtype)


@lowering("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _refuse_gradient(x)
    # The range always includes zero, and onnxruntime takes the scale 1 if that is all.
    low, high = F.pad(x.float().flatten(), [0, 1]).aminmax()
    # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
    scale = ((high - low) / low.new_full((), 255)).where(high != low, 1)
    zero = (-low / scale).nan_to_num(255).clamp(0, 255).round()
    levels = _levels(x.float() / scale, zero, [0, 255])
    return levels.to(torch.uint8), scale.to(x.dtype), zero.to(torch.uint8)


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.double() if zero is None else x.double() - zero


def _sums(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    if a_zero is not None and a_zero.dim() == 1 and a.dim() > 1:  # one for each row
        a_zero = a_zero[:, None]
    return _centred(a, a_zero) @ _centred(b, b_zero)


@lowering("MatMulInteger")
def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    return _sums(a, b, a_zero, b_zero).long().int()


def _requantized(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    bounds = [0, 255] if zero.dtype == torch.uint8 else [-128, 127]
    return _levels(sums.float() * factor, zero.reshape(()), bounds).to(zero.dtype)


@lowering("QLinearMatMul")
def quantized_product(
    a: Tensor,
    a_scale: Fixed,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Fixed,
    b_zero: Tensor,
    y_scale: Fixed,
    y_zero: Tensor,
) -> Tensor:
    factor = a_scale.float().reshape(()) * b_scale.float() / y_scale.float().reshape(())
    return _requantized(_sums(a, b, a_zero, b_zero), factor, y_zero)


@lowering("com.microsoft::MatMulIntegerToFloat")
def product_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Fixed,
    b_scale: Fixed,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    y = _sums(a, b, a_zero, b_zero).float() * (widened(a_scale) * widened(b_scale))
    return (y if bias is None else y + bias).to(b_scale.dtype)


@lowering("com.microsoft::DynamicQuantizeMatMul")
def dynamic_product(
    a: Tensor, b: Tensor, b_scale: Fixed, b_zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    levels, scale, zero = dynamic_quantize(widened(a))
    return product_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


def _window(call: Call, weights: int) -> dict[str, Any]:
    if call.rank(weights) not in (3, 4, 5):
        raise Unsupported
    return call.attributes("auto_pad", "group", "dilations", "pads", "strides")


@planned("ConvInteger")
def plan_integer_convolution(call: Call) -> Code:
    window = _window(call, 1)
    return call.invoke(integer_convolution, *map(call.tensor, range(4)), **window)


def integer_convolution(
    x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, **window: Any
) -> Tensor:
    w = _centred(w, None if w_zero is None else _spread(w_zero, w, 0, 0))
    sums = convolve(_centred(x, x_zero), w, **window)
    return sums.round().long().int()  # cuDNN may use a transform, which is a little off


@planned("QLinearConv")
def plan_quantized_convolution(call: Call) -> Code:
    window = _window(call, 3)
    return call.invoke(quantized_convolution, *(call.tensor(k, False) for k in range(9)), **window)


def quantized_convolution(*operands: Any, **window: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = operands
    sums = integer_convolution(x, w, x_zero, w_zero, **window)
    sums = sums if bias is None else sums + _spread(bias, sums, 1, 0)
    factor = x_scale.float() * w_scale.float() / y_scale.float()
    return _requantized(sums, _spread(factor, sums, 1, 0), y_zero)


@planned("com.microsoft::MatMulNBits")
def plan_block_product(call: Call) -> Code:
    """The weights are unpacked once, which trades memory for a plain product."""
    packed, scales, zero = (call.constant(index) for index in (1, 2, 3))
    bits, block = call.attribute("bits", 4), call.attribute("block_size")
    is_special = call.value(4) or call.attribute("weight_prepacked") or bits not in (2, 4, 8)
    if is_special or packed is None or scales is None or (call.value(3) and zero is None):
        raise Unsupported
    columns = call.attribute("N")
    levels = _unpacked(packed.reshape(columns, -1), bits).reshape(columns, -1, block)
    offset: Any = 1 << (bits - 1)
    if zero is not None:
        zero = zero.reshape(columns, -1)
        offset = _unpacked(zero, bits) if zero.dtype == np.uint8 else zero
        offset = offset[:, : levels.shape[1], None]
    matrix = (levels - offset) * scales.reshape(columns, -1, 1).astype(np.float32)
    matrix = matrix.reshape(columns, -1)[:, : call.attribute("K")].astype(scales.dtype)
    rounds = call.attribute("accuracy_level") == 4
    if rounds and (bits == 2 or block > 256 or (zero is not None and zero.dtype != np.uint8)):
        raise Unsupported  # whether the input is rounded then depends on the processor
    weight = call.weight("weight", matrix, is_trained=False)
    return call.invoke(block_product, call.tensor(0), weight, call.tensor(5), block * rounds)


def _unpacked(packed: Array, bits: int) -> Array:
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return fields.reshape(len(packed), -1).astype(np.float32)


def block_product(x: Tensor, weight: Tensor, bias: Tensor | None, block: int) -> Tensor:
    """With a `block`, each run of that many inputs is rounded to int8, as onnxruntime does."""
    if block:
        size = weight.shape[1]
        blocks = F.pad(widened(x), [0, (block - size % block) % block]).unflatten(-1, (-1, block))
        largest = blocks.detach().abs().amax(-1, keepdim=True)
        largest = largest.where(largest != 0, 1)
        blocks = _rounded(blocks * (largest.new_full((), 127) / largest)) * (largest / 127)
        x = blocks.flatten(-2)[..., :size].to(x.dtype)
    return F.linear(x, weight, bias)
