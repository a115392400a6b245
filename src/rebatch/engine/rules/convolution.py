"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import merge_into_sample_axis, per_channel, reshape
from rebatch.engine.values import STACKED, Batched, Value
from rebatch.runtime.arrays import Array


@rule("AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "LRN")
@rule("QLinearConv", "DepthToSpace", "SpaceToDepth", "Col2Im")
@rule("QLinearConv", "QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
@rule("NhwcConv", "NhwcMaxPool", "GroupNorm", domain=MICROSOFT)
def by_sample(context: Context, call: Call) -> list[Batched]:
    return merge_into_sample_axis(context, call, 0)


@rule("CausalConvWithState")
@rule("FusedConv", domain=MICROSOFT)
def with_state_or_residual(context: Context, call: Call) -> list[Batched]:
    return merge_into_sample_axis(context, call, 0, 3)


@rule("DeformConv")
def deform_conv(context: Context, call: Call) -> list[Batched]:
    return merge_into_sample_axis(context, call, 0, 2, 4)


def _row_offsets(context: Context, x: Value) -> ir.Value:
    """Where each row of `x` starts among the elements of the whole batch."""
    builder = context.builder
    return builder.op("Mul", builder.row_numbers(x.rank), math.prod(x.fixed))


@rule("MaxPool")
def max_pool(context: Context, call: Call) -> list[Batched]:
    results = merge_into_sample_axis(context, call, 0)
    if len(results) > 1 and call.node.outputs[1].name != "":  # the indices span all rows
        stacked = context.view(results[1], STACKED)
        own = context.builder.op("Sub", stacked, _row_offsets(context, call[0]))
        results[1] = call.result(own, STACKED, 1)
    return results


@rule("MaxUnpool")
def max_unpool(context: Context, call: Call) -> list[Batched]:
    builder, row = context.builder, call.row()
    if call.optional(2):
        if (given := call[2].constant) is None:
            raise Decline("its output shape is computed at run time")
        row = Value(tuple(given.tolist()), row.dtype)
    size = math.prod(row.fixed)
    inside = builder.checked_index(context.view(call[1], STACKED), size, wraps=False)
    moved = builder.op("Add", inside, _row_offsets(context, row))
    indices = call[1].batched(builder, moved, STACKED)
    inputs = [context.view(call[0], 0), context.view(indices, 0)]
    if call.optional(2):
        inputs.append(builder.concat(builder.op("Mul", builder.batch, row.fixed[0]), row.fixed[1:]))
    return call.emit_batched(inputs, 0)


@rule("Conv", "ConvTranspose")
def conv(context: Context, call: Call) -> Results:
    if not call.is_batched(1, 2):
        return merge_into_sample_axis(context, call, 0)
    if call.is_batched(1):
        y = _with_per_row_kernels(context, call)
    else:
        y = context.apply(call.op_type, call[0], call[1], **call.node.attributes)
    if (bias := call.optional(2)) is None:
        return y
    return context.apply("Add", y, per_channel(context, bias, y))


def _with_per_row_kernels(context: Context, call: Call) -> Value:
    """Convolve each row with its own kernel, as a matrix product over input patches (im2col).

    One convolution with a group for each row would do, but `group` is an attribute and so cannot
    follow the batch size.
    """
    apply, x, weights = context.apply, call[0], call[1]
    (samples, channels, *lengths), kernel = x.fixed, weights.fixed[2:]
    groups, places = call.attribute("group", 1), call.row().fixed[2:]
    rank = len(lengths)
    for k in reversed(range(rank)):  # [N, C, *L] -> [N, C, K0, P0, K1, P1, ...]
        zero = context.constant(0, x.type)
        slot = apply("Expand", zero, [*x.fixed[: 2 + k], 1, *x.fixed[3 + k :]])
        table = context.constant(_input_positions(call, k, lengths[k], kernel[k], places[k]))
        x = apply("Gather", apply("Concat", x, slot, axis=2 + k), table, axis=2 + k)
    order = [0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2)]
    depth = channels // groups * math.prod(kernel)
    patches = reshape(context, apply("Transpose", x, perm=order), [samples, groups, depth, -1])
    if call.op_type == "ConvTranspose":  # [C, M / G, *K] -> [G, M / G, C / G, K]
        grouped = reshape(context, weights, [groups, channels // groups, weights.fixed[1], -1])
        weights = apply("Transpose", grouped, perm=[0, 2, 1, 3])
    y = apply("MatMul", reshape(context, weights, [groups, -1, depth]), patches)
    return reshape(context, y, call.row().fixed)


def _input_positions(call: Call, axis: int, length: int, kernel: int, places: int) -> Array:
    """The input position under each kernel element and output place, or `length` for none."""

    def along(name: str, default: int) -> int:
        values: Sequence[int] | None = call.attribute(name)
        return values[axis] if values else default

    stride, reach = along("strides", 1), np.arange(kernel)[:, None] * along("dilations", 1)
    mode, before = call.attribute("auto_pad", "NOTSET"), along("pads", 0)
    if call.op_type == "Conv":
        if mode.startswith("SAME"):
            total = (places - 1) * stride + int(reach.max()) + 1 - length
            if total < -1:  # onnxruntime then crops, where the standard pads nothing
                raise Decline("its kernel differs between rows, and its stride skips input")
            total = max(total, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        source = np.arange(places) * stride + reach - before
    else:
        if mode != "NOTSET" or call.attribute("output_shape"):
            raise Decline("its kernel differs between rows, and its padding is implied")
        source, hole = np.divmod(np.arange(places) + before - reach, stride)
        source[hole != 0] = -1
    return np.where((source >= 0) & (source < length), source, length)
