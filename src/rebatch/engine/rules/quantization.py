"""Quantised operators. A scale that is computed from the data stays with its row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import (
    batch_first_input,
    layout_avoiding,
    merge_into_sample_axis,
    reshape,
)
from rebatch.engine.rules.linalg import product
from rebatch.engine.values import Batched, Value, shifted

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32


def _cast(context: Context, x: Value, dtype: ir.DataType) -> Value:
    return context.apply("Cast", x, to=int(dtype))


def _is_per_tensor(parameter: Value | None) -> bool:
    return parameter is None or parameter.shape in ((), (1,))


def _scalar(context: Context, parameter: Value) -> Value:
    if not _is_per_tensor(parameter):
        raise Decline("it has a scale or zero point for each row and channel")
    return reshape(context, parameter, [])


def _quantize(context: Context, x: Value, scale: Value, zero: Value, dtype: ir.DataType) -> Value:
    """QuantizeLinear spelled out, with the zero point as a float."""
    apply, bounds = context.apply, np.iinfo(dtype.numpy())
    levels = apply("Add", apply("Round", apply("Div", x, scale)), zero)
    low, high = (context.constant(bound, _FLOAT) for bound in (bounds.min, bounds.max))
    return _cast(context, apply("Clip", levels, low, high), dtype)


@rule("QuantizeLinear", "DequantizeLinear")
@rule("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def quantize_linear(context: Context, call: Call) -> Value | list[Batched]:
    if call.attribute("block_size"):
        raise Decline("it quantises its input in blocks")
    if call.is_batched(1, 2):
        return _with_per_row_scale(context, call)
    if _is_per_tensor(call[1]):
        return batch_first_input(context, call, call.batched().layout)
    axis = call.attribute("axis", 1)
    layout = layout_avoiding(call[0], [axis])
    return batch_first_input(context, call, layout, axis=shifted(axis, layout))


def _with_per_row_scale(context: Context, call: Call) -> Value:
    x, scale, given = call[0], _scalar(context, call[1]), call.optional(2)
    quantized = call.row().type if call.op_type == "QuantizeLinear" else x.type
    if scale.type != _FLOAT or quantized not in (ir.DataType.UINT8, ir.DataType.INT8):
        raise Decline("its scale differs between rows, in types other than float32 and 8 bits")
    zero = _cast(context, _scalar(context, given), _FLOAT) if given else context.constant(0, _FLOAT)
    if call.op_type == "QuantizeLinear":
        return _quantize(context, x, scale, zero, quantized)
    return context.apply("Mul", context.apply("Sub", _cast(context, x, _FLOAT), zero), scale)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(context: Context, call: Call) -> Sequence[Value]:
    apply, x = context.apply, call[0]
    zero, one, levels = (context.constant(number, _FLOAT) for number in (0, 1, 255))
    low = apply("Min", apply("ReduceMin", x, keepdims=0), zero)
    span = apply("Sub", apply("Max", apply("ReduceMax", x, keepdims=0), zero), low)
    # The standard divides by zero for a row of zeros. onnxruntime takes the scale 1 there.
    scale = apply("Where", apply("Greater", span, zero), apply("Div", span, levels), one)
    point = apply("Round", apply("Clip", apply("Neg", apply("Div", low, scale)), zero, levels))
    y = _quantize(context, x, scale, point, ir.DataType.UINT8)
    return y, scale, _cast(context, point, ir.DataType.UINT8)


@rule("MatMulInteger", "ConvInteger")
def integer_product(context: Context, call: Call) -> Value | list[Batched]:
    if call.is_batched(2):
        return _with_per_row_zero_point(context, call)
    if call.op_type == "ConvInteger":
        return merge_into_sample_axis(context, call, {0: 0})
    zero_points = call.shared_from(2)
    _check_per_tensor(call, [2], 1, [3])
    return product(context, call, call[0], call[1], lambda a, b: call.emit([a, b, *zero_points])[0])


def _check_per_tensor(call: Call, left: Sequence[int], weights: int, right: Sequence[int]) -> None:
    """The kernels take a parameter for each column only with a single matrix of weights."""
    by_column = all(
        p is None or _is_per_tensor(p) or (p.rank == 1 and not call.is_batched(weights))
        for p in map(call.optional, right)
    )
    if not by_column or not all(_is_per_tensor(call.optional(k)) for k in left):
        raise Decline("its scales or zero points span several matrices")


def _with_per_row_zero_point(context: Context, call: Call) -> Value:
    """The kernels take one zero point z. In exact integers, f(x - z) = f(x) - z * f(1)."""
    apply, x, weights = context.apply, call[0], call[1]

    def linear(operand: Value) -> Value:
        zero = context.constant(0, x.type)
        return apply(call.op_type, operand, weights, zero, call.optional(3), **call.node.attributes)

    shape = apply("Shape", x)
    if call.op_type == "MatMulInteger" and x.rank > 1:  # one vector of ones is enough
        shape = apply(
            "Concat",
            context.constant([1]),
            apply("Gather", shape, context.constant([x.rank - 1])),
            axis=0,
        )
    ones = apply("Expand", context.constant(1, x.type), shape)
    point = _cast(context, _scalar(context, call[2]), _INT32)
    return apply("Sub", linear(x), apply("Mul", point, linear(ones)))


@rule("QLinearMatMul")
def quantized_matmul(context: Context, call: Call) -> Batched:
    left, right = [call.shared(1), call.shared(2)], call.shared_from(4)
    _check_per_tensor(call, [1, 2], 3, [4, 5])
    return product(
        context, call, call[0], call[3], lambda a, b: call.emit([a, *left, b, *right])[0]
    )


def _to_float(
    context: Context, total: Value, a_scale: Value, b_scale: Value, bias: Value | None
) -> Value:
    y = context.apply("Mul", _cast(context, total, _FLOAT), context.apply("Mul", a_scale, b_scale))
    return y if bias is None else context.apply("Add", y, bias)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(context: Context, call: Call) -> Value:
    a, scale, point = context.apply_all("DynamicQuantizeLinear", [call[0]], {}, outputs=3)
    total = context.apply("MatMulInteger", a, call[1], point, call.optional(3))
    return _to_float(context, total, scale, call[2], call.optional(4))


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_to_float(context: Context, call: Call) -> Value:
    if call[2].type != _FLOAT:
        raise Decline("its scales are not float32")
    total = context.apply("MatMulInteger", call[0], call[1], call.optional(4), call.optional(5))
    return _to_float(context, total, _scalar(context, call[2]), call[3], call.optional(6))
