"""What the original's graph says about rows of given shapes: their cost, and whether they fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from rebatch.graph.cost import Cost, most_row_cost, row_cost
from rebatch.graph.inference import ShapeAnalysis
from rebatch.runtime.arrays import Row
from rebatch.sampling.conflicts import Conflict, first_conflict
from rebatch.sampling.sizes import Shapes


class Costs(NamedTuple):
    usual: Cost
    most: Cost  # if every size that the data decide is as large as it can be


class Analysis:
    """Any question may leave the graph annotated for other shapes than before."""

    def __init__(self, model: ir.Model) -> None:
        self.graph, self._opsets = model.graph, model.opset_imports
        self._annotated: Shapes | None = None
        self._costs: dict[tuple[tuple[int, ...], ...], Costs] = {}
        self._scales: Row = {}

    def annotate(self, shapes: Shapes) -> None:
        if shapes != self._annotated:
            self._annotated = shapes
            by_value = {value: shapes[value.name or ""] for value in self.graph.inputs}
            ShapeAnalysis(self._opsets).annotate_for(self.graph, by_value)

    def assume_scales(self, scales: Row) -> None:
        """Estimate costs with these values for the inputs that scale an image."""
        if scales and not self._scales:
            self._scales, self._costs = scales, {}

    def conflict(self, shapes: Shapes) -> Conflict | None:
        self.annotate(shapes)
        return first_conflict(self.graph)

    def costs(self, shapes: Shapes) -> Costs:
        key = tuple(shapes[value.name or ""] for value in self.graph.inputs)
        if key not in self._costs:
            scales = {
                value: ir.Tensor(array)
                for value, shape in zip(self.graph.inputs, key, strict=True)
                if (array := self._scales.get(value.name or "")) is not None
                if array.shape == shape
            }
            self._annotate_with(scales, shapes)
            self._costs[key] = Costs(row_cost(self.graph), most_row_cost(self.graph))
            self._annotate_with(dict.fromkeys(scales), shapes)
        return self._costs[key]

    def _annotate_with(
        self, contents: Mapping[ir.Value, ir.TensorProtocol | None], shapes: Shapes
    ) -> None:
        for value, content in contents.items():
            value.const_value = content
            self._annotated = None
        self.annotate(shapes)
