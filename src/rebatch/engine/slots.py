"""Batch a model that was traced above batch 1, by dealing the rows into groups.

The engine takes one call of the original, a group, for its row. This module puts the real rows into
the slots of those groups, and takes their results out again.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from rebatch.engine import interface, views
from rebatch.engine.builder import Builder, Operand, typed
from rebatch.engine.values import STACKED, Batched, Value
from rebatch.graph.shapes import Shape, dims_of, shape_of, without_names
from rebatch.results import AxisChoice, Conversion
from rebatch.settings import Axis
from rebatch.signature.declaring import declare
from rebatch.signature.frozen import Frozen, Place, group_name

GROUPS_OPSET = 9


def engine_axes(frozen: Frozen) -> dict[str, Axis]:
    """The axes of a batch of groups."""
    return {name: "new" if place else "shared" for name, place in frozen.places.items()}


def declare_slots(graph: ir.Graph, frozen: Frozen) -> None:
    """Give the inputs the number of slots, where the file declares that size as open."""
    for value in graph.inputs:
        place, shape = frozen.inputs.get(value.name or ""), shape_of(value)
        if place and not place.merged and shape:
            shape[place.axis] = frozen.slots
            value.shape = ir.Shape(shape)


class SlotGroups:
    """Adds the inputs to `builder`, whose `batch` then counts groups. `inputs` are those groups."""

    def __init__(
        self, builder: Builder, frozen: Frozen, declared: Mapping[ir.Value, Shape | None]
    ) -> None:
        self._builder, self._frozen = builder, frozen
        slots = frozen.slots
        given: dict[ir.Value, Value] = {}
        for value, shape in declared.items():
            if (place := frozen.inputs.get(value.name or "")) is None:
                given[value] = interface.add_input(builder, value, shape, "shared")
                continue
            row = place.row_shape(shape, slots)
            tensor = declare(builder.input(None, None), value, row, place.batch_axis)
            placement = interface.placement_of(place.batch_axis)
            given[value] = Value(without_names(row), value.dtype).placed(builder, tensor, placement)
        self._rows = interface.count_rows(builder, list(given.values()))
        builder.batch = builder.op("Div", builder.op("Add", self._rows, [slots - 1]), [slots])
        self._total = builder.op("Mul", builder.batch, [slots])
        # The last group is filled up with copies of the first row, which is as valid as that row.
        numbers = builder.arange(self._total)
        is_real = builder.cast(builder.op("Less", numbers, self._rows), ir.DataType.INT64)
        self._table = builder.op("Reshape", builder.op("Mul", numbers, is_real), [-1, slots])
        self.inputs = [
            self._grouped(value, x) if isinstance(x, Batched) else x for value, x in given.items()
        ]

    def _grouped(self, original: ir.Value, rows: Batched) -> Batched:
        builder, place = self._builder, self._frozen.inputs[original.name or ""]
        assert place is not None
        dims, axis, rank = dims_of(original), place.axis, place.rank
        dealt = builder.op("Gather", rows.views[rows.layout], self._table, axis=rows.layout or 0)
        if place.merged:  # [groups, slots, ..., T, ...]
            beside = builder.move_axis(dealt, rank + 2, 1, axis + 1 + (place.merged != "blocks"))
            value = self._merged(beside, rank + 2, axis + 1, [(dims or ())[axis] or 0])
        else:
            value = builder.move_axis(dealt, rank + 1, axis, 0)
        typed(value, original.dtype, views.view_shape(dims, STACKED))
        return Batched(dims, original.dtype, builder, STACKED, {STACKED: value})

    def holding(self, rows: int) -> int:
        """The number of groups that these rows take."""
        return -(-rows // self._frozen.slots)

    def finish(self) -> None:
        """Replace the builder's outputs, which hold groups, by outputs that hold rows."""
        builder, done = self._builder, {value: value for value in self._builder.inputs}
        for value in builder.outputs:
            if value not in done:
                place = self._frozen.outputs[value.name or ""]
                done[value] = self._ungrouped(value, place) if place else value
        builder.outputs = [done[value] for value in builder.outputs]

    def _ungrouped(self, groups: ir.Value, place: Place) -> ir.Value:
        builder, slots, axis, rank = self._builder, self._frozen.slots, place.axis, place.rank
        if place.merged:
            positions = builder.arange(builder.sizes(groups, axis + 1, axis + 2))
            in_blocks = place.merged == "blocks"
            table = builder.op("Reshape", positions, [slots, -1] if in_blocks else [-1, slots])
            apart = builder.op("Gather", groups, table, axis=axis + 1)
            beside = builder.move_axis(apart, rank + 2, axis + 1 + (not in_blocks), 1)
            axis, rank = 0, rank + 1
        else:
            beside = builder.move_axis(groups, rank + 1, 0, axis)
        filled = self._merged(beside, rank + 1, axis, self._total)
        rows = builder.op("Gather", filled, builder.arange(self._rows), axis=axis)
        shape = place.row_shape((shape_of(groups) or [])[1:], slots)
        declare(rows, groups, shape, place.batch_axis)
        groups.name, groups.shape = group_name(groups.name), None
        return rows

    def _merged(self, x: ir.Value, rank: int, axis: int, size: Operand) -> ir.Value:
        """Merge `axis` with the next one. A 0 copies the size at its place, so the rank is kept."""
        builder = self._builder
        target = builder.concat([0] * axis, size, [1, *[0] * (rank - axis - 2)])
        return builder.squeeze(builder.op("Reshape", x, target), axis + 1)

    def describe(self, conversion: Conversion, given: Mapping[str, Axis]) -> None:
        """Make the conversion of a batch of groups describe the batch of rows."""
        frozen = self._frozen

        def choice(name: str, place: Place | None) -> AxisChoice:
            if place is None:
                return AxisChoice(axis="shared", reason="all slots of the original share it")
            how = f"are merged into axis {place.axis}" if place.merged else "were found there"
            reason = f"the {frozen.slots} slots of the original {how}"
            is_given = name in given and not place.merged and given[name] != "new"
            return AxisChoice(axis=place.batch_axis, reason="given" if is_given else reason)

        conversion.inputs = {name: choice(name, place) for name, place in frozen.inputs.items()}
        conversion.outputs = {name: choice(name, place) for name, place in frozen.outputs.items()}
        conversion.notes.append(
            f"The original takes {frozen.slots} rows at a time, so a batch is filled up to a "
            f"multiple of {frozen.slots} inside the model."
        )
