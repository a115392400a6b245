"""Which input element each element of a value is, where only moves and constants lie between."""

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

_MOVERS = {"Slice", "Gather", "Split", "Transpose", "Tile", "Concat"}
_KEEPERS = {"Cast", "CastLike", "Round", "Floor", "Ceil"}
_CLAMPS = {"Clip", "Min", "Max", "Abs", "Relu"}
_MAX_SIZE = 1 << 22
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Origin:
    """value = scale * input[element] + offset, for the elements that are not -1."""

    element: Array  # numbered through all inputs, as float64 so that one kernel moves all three
    scale: Array
    offset: Array
    clamped: bool = False  # any input is valid, but only these make a difference

    def arranged(self, move: Callable[[Array], Array]) -> Origin:
        return Origin(move(self.element), move(self.scale), move(self.offset), self.clamped)

    def broadcast_to(self, shape: tuple[int, ...]) -> Origin:
        return self.arranged(lambda part: np.broadcast_to(part, shape))


class Origins:
    def __init__(self, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        self._evaluator = NodeEvaluator(opsets)
        self.starts: dict[ir.Value, int] = {}
        self.count = 0
        for value in graph.inputs:
            self.starts[value] = self.count
            self.count += math.prod(fixed_shape_of(value) or ())
        self._known: dict[ir.Value, Origin | None] = {}

    def of(self, value: ir.Value | None, depth: int = 0) -> Origin | None:
        if value is None or value.const_value is not None or depth > _MAX_DEPTH:
            return None
        if value not in self._known:
            shape = fixed_shape_of(value)
            small = shape is not None and math.prod(shape) <= _MAX_SIZE
            self._known[value] = self._derive(value, shape or (), depth + 1) if small else None
        return self._known[value]

    def _derive(self, value: ir.Value, shape: tuple[int, ...], depth: int) -> Origin | None:
        if value in self.starts:
            element = self.starts[value] + np.arange(math.prod(shape), dtype=np.float64)
            return Origin(element.reshape(shape), np.ones(shape), np.zeros(shape))
        node = value.producer()
        if node is None or node.domain or not node.inputs:
            return None
        if node.op_type in _MOVERS:
            return self._moved(node, value.index() or 0, depth)
        if node.op_type in ("Add", "Sub", "Mul", "Div"):
            return self._affine(node, shape, depth)
        if node.op_type not in {*RESHAPING, *_KEEPERS, *_CLAMPS, "Expand"}:
            return None
        if (source := self.of(node.inputs[0], depth)) is None:
            return None
        if node.op_type in RESHAPING:
            return source.arranged(lambda part: part.reshape(shape))
        return replace(
            source.broadcast_to(shape), clamped=source.clamped or node.op_type in _CLAMPS
        )

    def _moved(self, node: ir.Node, index: int, depth: int) -> Origin | None:
        moved = node.inputs if node.op_type == "Concat" else node.inputs[:1]
        others = [queries.constant(value) for value in node.inputs[len(moved) :]]
        if any(
            a is None and v is not None
            for a, v in zip(others, node.inputs[len(moved) :], strict=True)
        ):
            return None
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

    def _affine(self, node: ir.Node, shape: tuple[int, ...], depth: int) -> Origin | None:
        flipped = queries.constant(node.inputs[0]) is not None
        number = queries.constant(node.inputs[not flipped])
        source = None if number is None else self.of(node.inputs[flipped], depth)
        if source is None or number is None or (flipped and node.op_type == "Div"):
            return None
        source, c = source.broadcast_to(shape), number.astype(np.float64)
        if node.op_type in ("Mul", "Div"):
            with np.errstate(all="ignore"):
                factor = c if node.op_type == "Mul" else 1 / c
                return replace(source, scale=source.scale * factor, offset=source.offset * factor)
        if node.op_type == "Sub" and flipped:
            return replace(source, scale=-source.scale, offset=c - source.offset)
        return replace(source, offset=source.offset + (c if node.op_type == "Add" else -c))
