"""Pad an output whose shape differs between rows to the largest in the batch."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from rebatch.engine.builder import Builder
from rebatch.engine.fallback import close_loop, open_loop
from rebatch.engine.values import STACKED, Batched

OPSET = 13  # from here on a Loop can carry a sequence


class Padded:
    """Receives the rows of a ragged value from the per-row loop, and stacks them."""

    lengths: ir.Value  # [B], or [B, n] where n axes are ragged

    def __init__(self, value: Batched, axes: Sequence[int]) -> None:
        self.value, self.axes = value, axes

    def __call__(self, rows: ir.Value, shapes: ir.Value) -> None:
        builder, dtype = self.value.scope, self.value.type
        largest = builder.with_axes("ReduceMax", _as_float(builder, shapes), [0], keepdims=0)
        largest = builder.cast(largest, ir.DataType.INT64)
        body, number = open_loop(builder)
        row = body.op("SequenceAt", rows, number)
        for axis in self.axes:  # Pad has kernels for few types
            missing = body.op(
                "Sub", body.slice(largest, 0, axis, axis + 1), body.sizes(row, axis, axis + 1)
            )
            gap = body.concat(body.sizes(row, 0, axis), missing, body.sizes(row, axis + 1))
            row = body.concat(row, body.op("Expand", body.zero(dtype), gap), axis=axis)
        body.output(row, dtype, None)
        self.value.views[STACKED] = close_loop(builder, body).outputs[1]
        self.lengths = builder.op(
            "Gather", shapes, self.axes if len(self.axes) > 1 else self.axes[0], axis=1
        )


def _as_float(builder: Builder, sizes: ir.Value) -> ir.Value:
    """Older runtimes have no ReduceMax for int64."""
    return builder.cast(sizes, ir.DataType.DOUBLE)
