"""Pad an output whose shape differs between rows to the largest in the batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.engine.builder import Builder
from rebatch.engine.values import STACKED, Batched
from rebatch.graph import queries
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.shapes import shape_of

OPSET = 13  # from here on a Loop can carry a sequence


def laid_out_without_rank(graph: ir.Graph) -> set[str | None]:
    """The outputs that are padded on every axis, because onnx alone cannot infer their rank.

    Programs rely on that layout, so it stays although the analysis knows the rank.
    """
    operators = set(map(queries.operator, queries.nested(graph)))
    if graph.opset_imports[""] >= 16 or operators.isdisjoint(("GreaterOrEqual", "LessOrEqual")):
        return set()
    copy, analysis = graph.clone(), ShapeAnalysis(graph.opset_imports)
    analysis.completes_comparisons = False
    analysis.annotate_for(copy, {value: shape_of(value) for value in copy.inputs})
    return {value.name for value in copy.outputs if shape_of(value) is None}


@dataclass(frozen=True)
class VaryingRank:
    """How to give a row back the axes that a Squeeze without axes has taken from it."""

    rank: int
    lost_axes: Sequence[int]
    message: str  # for a row that has another rank even then


class Padded:
    """Receives the rows of a ragged value from the per-row loop, and stacks them."""

    lengths: ir.Value  # [B], or [B, n] where n axes are ragged

    def __init__(self, value: Batched, axes: Sequence[int], varying: VaryingRank | None) -> None:
        self.value, self.axes, self._varying = value, axes, varying

    def adjusted(self, body: Builder, row: ir.Value) -> ir.Value:
        """A row's result, at the rank that all rows must have."""
        if (varying := self._varying) is None:
            return row
        rank, lost = varying.rank, varying.lost_axes
        missing = body.op("Sub", rank, body.op("Size", body.op("Shape", row)))
        is_whole, is_squeezed = (body.op("Equal", missing, count) for count in (0, len(lost)))
        is_neither = body.op("Not", body.op("Or", is_whole, is_squeezed))
        missing = body.op("Add", missing, body.zero_unless(is_neither, varying.message))
        # From opset 13 on the axes may be computed. A whole row gets none.
        axes = body.op("Slice", list(lost) or [0], [0], body.unsqueeze(missing, 0))
        return body.op("Unsqueeze", row, axes)

    def stack(self, rows: ir.Value, shapes: ir.Value) -> None:
        """Pad the sequence of rows, whose shapes are given, to the largest of them."""
        builder, dtype = self.value.scope, self.value.type
        largest = builder.largest(shapes)
        body, number = builder.open_loop()
        row = body.op("SequenceAt", rows, number)
        for axis in self.axes:  # Pad has kernels for few types
            wanted = body.slice(largest, 0, axis, axis + 1)
            missing = body.op("Sub", wanted, body.sizes(row, axis, axis + 1))
            gap = body.concat(body.sizes(row, 0, axis), missing, body.sizes(row, axis + 1))
            row = body.concat(row, body.op("Expand", body.zero(dtype), gap), axis=axis)
        body.output(row, dtype, None)
        self.value.views[STACKED] = builder.close_loop(body).outputs[1]
        ragged = self.axes if len(self.axes) > 1 else self.axes[0]
        self.lengths = builder.op("Gather", shapes, ragged, axis=1)
