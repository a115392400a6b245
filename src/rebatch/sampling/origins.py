"""Trace each element of a value back to the input element that it comes from.

This works through operators that rearrange elements, and through arithmetic with constants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.evaluator import NodeEvaluator
from rebatch.graph.operators import RESHAPING
from rebatch.graph.shapes import fixed_shape_of
from rebatch.runtime.arrays import Array

_REARRANGING = {"Slice", "Gather", "Split", "Transpose", "Tile", "Concat"}
_NEARLY_IDENTITY = {"Cast", "CastLike", "Round", "Floor", "Ceil"}
_CLAMPS = {"Clip", "Min", "Max", "Abs", "Relu"}
_MAX_SIZE = 1 << 22
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Origin:
    """Says that value = scale * input[element] + offset. An `element` of -1 has no such origin."""

    # An index into all inputs, flattened and concatenated. It is float64 like the other two arrays,
    # so that the same kernel can rearrange all three.
    element: Array
    scale: Array
    offset: Array
    # Whether a clamp lies on the way, so that an input outside the bounds is still valid.
    clamped: bool = False

    def rearranged(self, move: Callable[[Array], Array]) -> Origin:
        return Origin(move(self.element), move(self.scale), move(self.offset), self.clamped)

    def broadcast_to(self, shape: tuple[int, ...]) -> Origin:
        return self.rearranged(lambda part: np.broadcast_to(part, shape))


class Origins:
    """Finds the `Origin` of values in one graph, whose input shapes must be fixed."""

    def __init__(self, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        self._evaluator = NodeEvaluator(opsets)
        self.starts: dict[ir.Value, int] = {}  # the index of each input's first element
        self.count = 0  # the number of elements in all inputs
        for value in graph.inputs:
            self.starts[value] = self.count
            self.count += math.prod(fixed_shape_of(value) or ())
        self._cache: dict[ir.Value, Origin | None] = {}

    def of(self, value: ir.Value | None, depth: int = 0) -> Origin | None:
        """Return the origin of a value, or None if it cannot be traced."""
        if value is None or value.const_value is not None or depth > _MAX_DEPTH:
            return None
        if value not in self._cache:
            shape = fixed_shape_of(value)
            small = shape is not None and math.prod(shape) <= _MAX_SIZE
            self._cache[value] = self._derive(value, shape or (), depth + 1) if small else None
        return self._cache[value]

    def _derive(self, value: ir.Value, shape: tuple[int, ...], depth: int) -> Origin | None:
        if value in self.starts:
            element = self.starts[value] + np.arange(math.prod(shape), dtype=np.float64)
            return Origin(element.reshape(shape), np.ones(shape), np.zeros(shape))
        node = value.producer()
        if node is None or node.domain or not node.inputs:
            return None
        if node.op_type in _REARRANGING:
            return self._through_rearranging(node, value.index() or 0, depth)
        if node.op_type in ("Add", "Sub", "Mul", "Div"):
            return self._through_arithmetic(node, shape, depth)
        if node.op_type not in {*RESHAPING, *_NEARLY_IDENTITY, *_CLAMPS, "Expand"}:
            return None
        if (source := self.of(node.inputs[0], depth)) is None:
            return None
        if node.op_type in RESHAPING:
            return source.rearranged(lambda part: part.reshape(shape))
        clamped = source.clamped or node.op_type in _CLAMPS
        return replace(source.broadcast_to(shape), clamped=clamped)

    def _through_rearranging(self, node: ir.Node, index: int, depth: int) -> Origin | None:
        moved = node.inputs if node.op_type == "Concat" else node.inputs[:1]
        indices = node.inputs[len(moved) :]
        if any(value is not None and queries.constant(value) is None for value in indices):
            return None
        others = [queries.constant(value) for value in indices]
        found = [self.of(value, depth) for value in moved]
        shapes = [fixed_shape_of(value) for value in moved]
        if not any(found) or None in shapes:
            return None
        parts = []
        for field in ("element", "scale", "offset"):
            arrays = [
                np.array(getattr(origin, field)) if origin else np.full(shape or (), -1.0)
                for origin, shape in zip(found, shapes, strict=True)
            ]
            if (results := self._evaluator.evaluate(node, [*arrays, *others])) is None:
                return None
            parts.append(results[index])
        element, scale, offset = parts
        return Origin(element, scale, offset, any(origin.clamped for origin in found if origin))

    def _through_arithmetic(
        self, node: ir.Node, shape: tuple[int, ...], depth: int
    ) -> Origin | None:
        constant_first = queries.constant(node.inputs[0]) is not None
        traced, fixed = node.inputs[::-1] if constant_first else node.inputs
        number = queries.constant(fixed)
        source = None if number is None else self.of(traced, depth)
        if source is None or number is None or (constant_first and node.op_type == "Div"):
            return None
        source, c = source.broadcast_to(shape), number.astype(np.float64)
        if node.op_type in ("Mul", "Div"):
            with np.errstate(all="ignore"):
                factor = c if node.op_type == "Mul" else 1 / c
                return replace(source, scale=source.scale * factor, offset=source.offset * factor)
        if node.op_type == "Sub" and constant_first:
            return replace(source, scale=-source.scale, offset=c - source.offset)
        return replace(source, offset=source.offset + (c if node.op_type == "Add" else -c))
