"""An integer product whose rows each have their own zero point, in one call of the kernel.

The kernels take one zero point z for the whole batch. As (x - z) @ W = x @ W - z * sum(W), a row's
own z is appended to x a few times, and W gets as many rows that add up to -sum(W). The result is
exact, and costs less than two more passes over it to multiply and subtract.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from rebatch.engine.driver import Context
from rebatch.engine.registry import MICROSOFT
from rebatch.engine.rules.common import layout_avoiding
from rebatch.engine.values import Batched, Shared, Value
from rebatch.graph.shapes import fully_fixed
from rebatch.runtime.arrays import Array

_MOST_EXTRA_ROWS = 192  # about where the two passes become cheaper
# Two neighbouring int8 weights within 64 cannot saturate on x86 without VNNI.
_EXTRA_LEVELS = {np.dtype(np.int8): (-64, 64), np.dtype(np.uint8): (0, 255)}


def float_sums(
    context: Context, x: Value, weights: Value, point: Value, weight_point: Value | None
) -> Value | None:
    """MatMulInteger's result as float32, for a scalar `point`. None if the weights do not suit."""
    if not x.shape or not isinstance(x, Batched) or not isinstance(weights, Shared):
        return None
    if weight_point is not None and not isinstance(weight_point, Shared):
        return None
    if (extended := _extended(context, weights, weight_point)) is None:
        return None
    apply, builder = context.apply, context.builder
    extra = [extended.fixed[0] - weights.fixed[0]]
    if (fixed := fully_fixed(x.dims[:-1])) is None:
        leading = apply("Gather", apply("Shape", x), list(range(x.rank - 1)))
        shape = apply("Concat", leading, extra, axis=0)
    else:
        shape = context.constant([*fixed, *extra])
    wide = apply("Concat", x, apply("Expand", point, shape), axis=x.rank - 1)
    layout, one = layout_avoiding(wide, [-1]), builder.constant(1, ir.DataType.FLOAT)
    inputs = [context.view(wide, layout), extended.value, one, one]
    if weight_point is not None:
        # The kernel wants the weights' scale in the shape of their zero point.
        inputs[3] = builder.constant(np.ones(weight_point.fixed, np.float32))
        inputs += [builder.zero(x.type), weight_point.value]
    sums = builder.node("MatMulIntegerToFloat", inputs, {}, domain=MICROSOFT).outputs[0]
    dims = (*x.dims[:-1], weights.dims[1])
    return Batched(dims, ir.DataType.FLOAT, builder, layout, {layout: sums})


def _extended(context: Context, weights: Shared, point: Shared | None) -> Shared | None:
    """The weights with their extra rows. Layers with the same weights get one copy."""
    zero = np.zeros(()) if point is None else point.constant
    if weights.tensor is None or weights.rank != 2 or zero is None or zero.ndim > 1:
        return None
    derived, key = context.facts.derived_weights, (weights.value, zero.tobytes())
    if key not in derived:
        matrix = weights.tensor.numpy()
        rows = _cancelling_rows(matrix, zero.astype(np.int64))
        derived[key] = (
            None if rows is None else context.constant(np.vstack([matrix, rows]), weights.type)
        )
    return derived[key]


def _cancelling_rows(matrix: Array, zero: Array) -> Array | None:
    """Rows that bring each column's sum, counted from its zero point, to 0."""
    low, high = _EXTRA_LEVELS[matrix.dtype]
    if not matrix.size or (zero <= low).any() or (zero >= high).any():
        return None
    missing = zero * len(matrix) - matrix.sum(axis=0, dtype=np.int64)
    needed = int(np.ceil(np.maximum(missing / (high - zero), missing / (low - zero)).max()))
    if needed > _MOST_EXTRA_ROWS:
        return None
    count = max(4, -(-needed // 4) * 4)  # the kernels work on four inputs at a time
    parts = (missing + np.arange(count)[:, None]) // count
    # A last row without a partner gets an idle one, so that it is not paired with a part.
    idle = np.zeros((len(matrix) % 2, matrix.shape[1]), np.int64)
    return (np.vstack([idle, parts]) + zero).astype(matrix.dtype)
