"""Run the batch a few rows at a time, inside the graph, so that activations stay in the cache."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import typed
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.interface import placement_of
from rebatch.engine.values import STACKED, Batched, Value
from rebatch.graph.shapes import Dims
from rebatch.settings import Axis

OPSET = 9


class Tiles:
    """A loop over tiles of at most `size` rows. The model is emitted into `context`."""

    def __init__(self, outer: Context, size: int) -> None:
        builder = self._outer = outer.builder

        def ceiling(dividend: ir.Value, divisor: ir.Value) -> ir.Value:
            rounded_up = builder.op("Add", dividend, builder.op("Sub", divisor, [1]))
            return builder.op("Div", rounded_up, divisor)

        # A loop stacks results of one shape. So the tiles are made equal, and the last is filled
        # up with copies of the last row, which is as valid as that row.
        self._count = ceiling(builder.batch, builder.constant([size]))
        # An empty batch has no tile. It gets the table of a single row, which nothing reads.
        empty = builder.one_if_empty()
        listed = builder.op("Add", self._count, empty)
        rows = ceiling(builder.op("Add", builder.batch, empty), listed)
        self._total = builder.op("Mul", self._count, rows)
        indices = builder.arange(builder.op("Mul", listed, rows))
        is_real = builder.op("Less", indices, builder.batch)
        indices = builder.op("Where", is_real, indices, builder.op("Sub", builder.batch, [1]))
        table = builder.reshape(indices, listed, rows)
        body, tile = builder.open_loop()
        # Tiles of one row have fixed shapes, and so get every fusion that the original gets.
        body.batch = builder.constant([1]) if size == 1 else rows
        numbers = body.op("Gather", table, tile)

        def selected(x: Batched) -> Batched:
            _require_numbers(x.dtype)
            value = body.op("Gather", outer.view(x, x.layout), numbers, axis=x.layout or 0)
            # Inference loses the rank here, and without it the runtime skips fusions in the body.
            single = x.shape if x.shape is None or x.layout is not STACKED else (1, *x.shape)
            typed(value, x.dtype, single if size == 1 else views.view_shape(x.shape, x.layout))
            return x.batched(body, value, x.layout)

        self.context = outer.child(body, selected)

    def join(
        self, results: Mapping[ir.Value, tuple[ir.Value, Dims | None, Axis]]
    ) -> dict[ir.Value, ir.Value]:
        """Join the tiles. `results` has each output's tensor for one tile, row shape and axis."""
        builder, body = self._outer, self.context.builder
        for original, (value, shape, axis) in results.items():
            _require_numbers(Value.of(original).dtype)
            body.output(value, original.dtype, views.view_shape(shape, placement_of(axis)))
        _, *stacks = builder.close_loop(body, count=self._count).outputs
        return {
            original: self._join_tiles(tiles, shape, axis)
            for (original, (_, shape, axis)), tiles in zip(results.items(), stacks, strict=True)
        }

    def _join_tiles(self, tiles: ir.Value, shape: Dims | None, axis: Axis) -> ir.Value:
        """[tiles, ..., rows, ...] -> [..., B, ...]"""
        builder = self._outer
        if axis == "shared":
            return builder.op("Gather", tiles, 0)
        at = 0 if axis == "new" else axis
        moved = builder.move_axis(tiles, len(shape or ()) + 1, 0, at)
        before, after = builder.sizes(moved, 0, at), builder.sizes(moved, at + 2)
        # Before opset 14 a size of 0 copies the one at its place, so the rank has to be kept.
        merged = builder.squeeze(builder.reshape(moved, before, self._total, [1], after), at + 1)
        return builder.op("Gather", merged, builder.arange(builder.batch), axis=at)


def _require_numbers(dtype: ir.DataType | None) -> None:
    if dtype in (None, ir.DataType.STRING):
        raise Decline("an input or output is not a tensor of numbers")
