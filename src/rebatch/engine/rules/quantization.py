"""Quantised operators. A scale that is computed from the data stays with its row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import (
    affine,
    batch_beside_axis,
    batch_first_input,
    merge_into_sample_axis,
    reshape,
)
from rebatch.engine.rules.linalg import product
from rebatch.engine.rules.zero_points import float_sums
from rebatch.engine.values import STACKED, Batched, Value
from rebatch.graph import queries

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_QUANTIZES_ALONG_AXIS = 13
WITHOUT_QUANTIZE_KERNEL = 28  # onnxruntime 1.32 loads this opset, but not its QuantizeLinear


def _is_per_tensor(parameter: Value | None) -> bool:
    return parameter is None or parameter.shape in ((), (1,))


def _scalar(context: Context, parameter: Value) -> Value:
    if not _is_per_tensor(parameter):
        raise Decline("it has a scale or zero point for each row and channel")
    return reshape(context, parameter, [])


def _as_float(context: Context, x: Value) -> Value:
    return x if x.type == _FLOAT else context.cast(x, _FLOAT)


def _rounded_to(context: Context, x: Value, precision: ir.DataType) -> Value:
    """The nearest number of that precision, as float32."""
    return _as_float(context, x if precision in (_FLOAT, x.type) else context.cast(x, precision))


def _quantize(context: Context, quotient: Value, zero: Value, dtype: ir.DataType) -> Value:
    """What QuantizeLinear does after it has divided by the scale. Both values are float32."""
    apply = context.apply
    levels = apply("Add", apply("Round", quotient), zero)
    # The kernel gives NaN the lowest level, and a Cast does not. A row of zeros that is divided by
    # its largest magnitude is all NaN.
    if context.builder.opset < WITHOUT_QUANTIZE_KERNEL:
        one, no_offset = context.constant(1, _FLOAT), context.constant(0, dtype)
        return apply("QuantizeLinear", levels, one, no_offset)
    bounds = np.iinfo(dtype.numpy())
    low, high = (context.constant(bound, _FLOAT) for bound in (bounds.min, bounds.max))
    raised = apply("Where", apply("Greater", levels, low), levels, low)
    return context.cast(apply("Min", raised, high), dtype)


@rule("QuantizeLinear", "DequantizeLinear")
@rule("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def quantize_linear(context: Context, call: Call) -> Results:
    if call.attribute("block_size"):
        raise Decline("it quantises its input in blocks")
    if call.is_batched(1, 2):
        return _with_per_row_scale(context, call)
    if _is_per_tensor(call[1]):
        return batch_first_input(context, call, call.batched().layout)
    return batch_beside_axis(context, call, call.attribute("axis", 1))


def _precision(context: Context, call: Call) -> ir.DataType:
    """The type that the kernel computes in. It is float32, but for QuantizeLinear from opset 23."""
    if call.op_type != "QuantizeLinear" or call.node.domain or context.builder.opset < 23:
        return _FLOAT
    precision = ir.DataType(call.attribute("precision") or call[1].type)
    if precision not in (_FLOAT, ir.DataType.FLOAT16):
        raise Decline(f"its scale differs between rows, and it divides in {precision.name}")
    return precision


def _quantize_rows(context: Context, call: Call, scale: Value, zero: Value) -> Batched:
    """Along the axis that has the batch, a scale for each position is a scale for each row."""
    builder, x = context.builder, call.batched()
    layout = x.layout if x.layout is not STACKED and x.shape and x.dims[x.layout] == 1 else STACKED
    inputs = [context.view(x, layout), context.view(scale, STACKED), context.view(zero, STACKED)]
    domain = "" if _QUANTIZES_ALONG_AXIS <= builder.opset < WITHOUT_QUANTIZE_KERNEL else MICROSOFT
    y = builder.node("QuantizeLinear", inputs, {"axis": layout or 0}, domain=domain).outputs[0]
    return call.result(y, layout)


def _with_per_row_scale(context: Context, call: Call) -> Value:
    quantizes, result = call.op_type == "QuantizeLinear", call.row().type
    if (result if quantizes else call[0].type) not in (ir.DataType.UINT8, ir.DataType.INT8):
        raise Decline("its scale differs between rows, and its levels are not 8-bit integers")
    precision, given = _precision(context, call), call.optional(2)
    if quantizes and call.is_batched(0) and {precision, call[0].type, call[1].type} == {_FLOAT}:
        point = _scalar(context, given) if given else context.constant(0, result)
        return _quantize_rows(context, call, _scalar(context, call[1]), point)
    x, scale = (_rounded_to(context, v, precision) for v in (call[0], _scalar(context, call[1])))
    zero = _as_float(context, _scalar(context, given)) if given else context.constant(0, _FLOAT)
    if quantizes:
        quotient = _rounded_to(context, context.apply("Div", x, scale), precision)
        return _quantize(context, quotient, zero, result)
    y = context.apply("Mul", context.apply("Sub", x, zero), scale)
    return y if result == _FLOAT else context.cast(y, result)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(context: Context, call: Call) -> Sequence[Value]:
    apply, x = context.apply, call[0]
    zero, one, levels = (context.constant(number, _FLOAT) for number in (0, 1, 255))
    low = apply("Min", apply("ReduceMin", x, keepdims=0), zero)
    span = apply("Sub", apply("Max", apply("ReduceMax", x, keepdims=0), zero), low)
    # The standard divides by zero for a row of zeros. onnxruntime takes the scale 1 there. Both
    # comparisons are false for NaN: such a scale stays NaN, and such a zero point becomes 255.
    scale = apply("Where", apply("Equal", span, zero), one, apply("Div", span, levels))
    exact = apply("Neg", apply("Div", low, scale))
    point = apply("Round", apply("Where", apply("Less", exact, levels), exact, levels))
    point = context.cast(point, ir.DataType.UINT8)
    return _quantize_rows(context, call, scale, point), scale, point


@rule("MatMulInteger", "ConvInteger")
def integer_product(context: Context, call: Call) -> Results:
    if call.is_batched(2):
        if call.op_type == "MatMulInteger" and _is_read_only_as_float(call.node.outputs[0]):
            point = _scalar(context, call[2])
            if (sums := float_sums(context, call[0], call[1], point, call.optional(3))) is not None:
                return sums
        return _with_per_row_zero_point(context, call)
    if call.op_type == "ConvInteger":
        return merge_into_sample_axis(context, call, 0)
    _check_per_tensor(call, [2], 1, [3])
    return product(context, call)


def _is_read_only_as_float(value: ir.Value) -> bool:
    """Whether Casts to float32 are its only readers, so that it may be float32 already."""
    readers = value.consumers()
    return (
        bool(readers)
        and not value.is_graph_output()
        and all(queries.operator(n) == "Cast" and n.outputs[0].dtype == _FLOAT for n in readers)
    )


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
        shape = apply("Concat", [1], apply("Gather", shape, [x.rank - 1]), axis=0)
    ones = apply("Expand", context.constant(1, x.type), shape)
    point = context.cast(_scalar(context, call[2]), _INT32)
    return apply("Sub", linear(x), apply("Mul", point, linear(ones)))


@rule("QLinearMatMul")
def quantized_matmul(context: Context, call: Call) -> Batched:
    _check_per_tensor(call, [1, 2], 3, [4, 5])
    return product(context, call, second=3)


def _sums(
    context: Context, x: Value, weights: Value, point: Value | None, weight_point: Value | None
) -> Value:
    """MatMulInteger's result as float32."""
    if isinstance(point, Batched):
        sums = float_sums(context, x, weights, _scalar(context, point), weight_point)
        if sums is not None:
            return sums
    return context.cast(context.apply("MatMulInteger", x, weights, point, weight_point), _FLOAT)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(context: Context, call: Call) -> Value:
    a, scale, point = context.apply_all("DynamicQuantizeLinear", [call[0]], {}, outputs=3)
    total = _sums(context, a, call[1], point, call.optional(3))
    return affine(context, total, context.apply("Mul", scale, call[2]), call.optional(4))


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_to_float(context: Context, call: Call) -> Value:
    if not call.is_batched(*range(1, 7)) and call[1].rank == 2:
        _check_per_tensor(call, [2, 4], 1, [3, 5])
        return product(context, call)
    if call[2].type != _FLOAT:
        raise Decline("its scales are not float32")
    total = _sums(context, call[0], call[1], call.optional(4), call.optional(5))
    scale = context.apply("Mul", _scalar(context, call[2]), call[3])
    return affine(context, total, scale, call.optional(6))
