"""Run the original on rows alone and padded, to see which axes of its values the padding lengthens.

Only shapes are read, and the values that follow from masks, lengths and shapes alone. Those are the
same for every row of a length, so nothing that is seen here depends on which rows were drawn.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.graph import instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.editor import Editor
from rebatch.graph.operators import is_random
from rebatch.results import Padding
from rebatch.runtime.arrays import Array, Row
from rebatch.settings import RuntimeSettings
from rebatch.verification.checks.padding.spans import Span, hull, span_of

# The places of a tensor that are padded along these axes, and along no other.
Region = frozenset[int]
REAL: Region = frozenset()
_SHAPE = "rebatch_shape_of_"


@dataclass
class Seen:
    """What is known of one value."""

    # Its shape for a row alone and for the same row padded, for each row that was run.
    shapes: list[tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=list)
    padded: Region = REAL  # the axes that the padding lengthens
    is_regular: bool = True  # False if its rank varies, or if padding shortens it
    spans: dict[Region, Span] = field(default_factory=dict)
    varies: bool = False  # whether the padding changed it, if its content was read

    @property
    def sizes(self) -> list[int]:
        """The largest size of each axis."""
        return [max(sizes) for sizes in zip(*(whole for _, whole in self.shapes), strict=False)]

    def add_shapes(self, alone: tuple[int, ...], whole: tuple[int, ...]) -> None:
        self.shapes.append((alone, whole))
        pairs = list(zip(alone, whole, strict=False))
        self.padded |= {axis for axis, (a, b) in enumerate(pairs) if a != b}
        same_rank = len(alone) == len(whole) == len(self.shapes[0][0])
        self.is_regular &= same_rank and all(a <= b for a, b in pairs)

    def add_content(self, alone: Array, whole: Array) -> None:
        self.varies |= not np.array_equal(alone, whole)
        for region in regions(self.padded) if self.is_regular else ():
            place = [slice(n, None) if k in region else slice(n) for k, n in enumerate(alone.shape)]
            if (part := np.asarray(whole[tuple(place)])).size:
                span = span_of(part)
                self.spans[region] = hull(span, self.spans.get(region, span))


def regions(axes: Collection[int]) -> Iterator[Region]:
    for count in range(len(axes) + 1):
        yield from map(frozenset, itertools.combinations(axes, count))


def data_values(graph: ir.Graph, padding: Padding) -> set[ir.Value]:
    """The values that can differ between two rows of the same shapes."""
    given = [v for v in graph.inputs if v.name not in (*padding.masks, *padding.lengths)]
    return {*given, *dependents(graph, given, is_random)}


def observe(
    original: Path,
    settings: RuntimeSettings,
    graph: ir.Graph,
    padding: Padding,
    cases: Iterable[tuple[Row, int]],
) -> dict[ir.Value, Seen]:
    """Run each row alone and padded to its length, and describe the values of the original's graph.

    Constants are left out.
    """
    varying = set(graph.inputs)
    for node in graph:
        if not varying.isdisjoint(queries.operands(node)):
            varying.update(node.outputs)
    values = {
        value.name: value
        for value in (*graph.inputs, *(v for node in graph for v in node.outputs))
        if value.name and value.const_value is None and queries.is_tensor(value)
    }
    read = varying - data_values(graph, padding)
    copy = instrument.open_model(original)
    _expose(copy, values, {value.name for value in read})
    session = instrument.start_session(copy, settings)
    seen = {value: Seen() for value in values.values()}
    for row, length in cases:
        alone, whole = session.run(row), session.run(_padded(row, padding, length))
        for name, value in values.items():
            seen[value].add_shapes(*(tuple(run[_SHAPE + name].tolist()) for run in (alone, whole)))
            if value in read:
                seen[value].add_content(alone[name], whole[name])
    return seen


def _expose(model: ir.Model, measured: Collection[str], read: Collection[str | None]) -> None:
    graph, start = model.graph, Editor(model.graph, "rebatch.observed.")
    for value in (*graph.inputs, *(v for node in graph for v in node.outputs)):
        if value.name not in measured:
            continue
        editor = start.after(value)
        shape = editor.op("Shape", value)
        editor.tap(shape).name = f"{_SHAPE}{value.name}"
        # The users wait for the shape. The runtime could otherwise take all shapes last, and hold
        # every value in memory until then.
        editor.replace_uses(value, editor.op("Reshape", value, shape))
        if value.name in read:
            editor.tap(value)


def _padded(row: Row, padding: Padding, length: int) -> Row:
    result = dict(row)
    for name, axes in padding.inputs.items():
        widths = [(0, length - n if k in axes else 0) for k, n in enumerate(row[name].shape)]
        fill = "" if row[name].dtype == object else padding.masks.get(name, 0)
        result[name] = np.pad(row[name], widths, constant_values=fill)
    return result
