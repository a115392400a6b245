"""Integer arithmetic on unknowns, to see that `t + 4` lies 4 after `t` whatever `t` is."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Container, Iterator

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.operators import RESHAPING
from rebatch.graph.shapes import Shape, Size, fixed_shape_of, rank_of

Unknown = tuple[ir.Value, int] | str  # an element of a tensor, or the name of an open size
# A sum of products of unknowns, each with its factor. The empty product holds the constant term.
Sum = dict[tuple[Unknown, ...], int]

ADDING = frozenset({*RESHAPING, "Cast", "Concat", "Add", "Sub", "Neg"})
ARITHMETIC = ADDING | {"Mul", "Gather", "Slice"}
INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_MAX_DEPTH = 12
_MAX_LENGTH = 16  # of a tensor, of a sum and of a product


class Sums:
    def __init__(
        self,
        operators: Container[str] = ADDING,
        sizes_in: Callable[[ir.Value], Shape | None] = lambda _: None,
    ) -> None:
        """The result of any other operator is an unknown. `sizes_in` tells which elements of a
        tensor are sizes that were read from a shape."""
        self._operators, self._sizes_in = operators, sizes_in

    def of(self, value: ir.Value | None, depth: int = 0) -> list[Sum] | None:
        """Each element of a short integer tensor as a sum."""
        shape = fixed_shape_of(value)
        if value is None or shape is None or (count := math.prod(shape)) > _MAX_LENGTH:
            return None
        if (known := queries.constant(value)) is not None:
            return [{(): int(item)} for item in known.ravel()]
        if (sizes := self._sizes_in(value)) and None not in sizes:
            return [{(size,): 1} if isinstance(size, str) else {(): size or 0} for size in sizes]
        node = value.producer()
        derived = self._of_result(node, depth + 1) if node and depth < _MAX_DEPTH else None
        if derived is not None and len(derived) == count and all(map(_is_short, derived)):
            return derived
        return [{((value, k),): 1} for k in range(count)]

    def _of_result(self, node: ir.Node, depth: int) -> list[Sum] | None:
        first, name = node.inputs[0] if node.inputs else None, queries.operator(node)
        if name not in self._operators or first is None or first.dtype not in INTEGERS:
            return None
        if name in RESHAPING or name == "Cast":
            return self.of(first, depth) if node.outputs[0].dtype in INTEGERS else None
        if name in ("Gather", "Slice"):
            return _picked(node, self.of(first, depth))
        rank = rank_of(first)
        parts = [part for value in node.inputs if (part := self.of(value, depth))]
        if rank > 2 or len(parts) < len(node.inputs):
            return None
        if name == "Concat":
            return [item for part in parts for item in part] if rank == 1 else None
        if name == "Neg":
            return [subtract({}, item) for item in parts[0]]
        combine = {"Add": add, "Sub": subtract, "Mul": _multiply}[name]
        left, right = (
            np.array(part, object).reshape(fixed_shape_of(value) or ())
            for part, value in zip(parts, node.inputs, strict=True)
        )
        return [combine(a, b) for a, b in np.broadcast(left, right)]


def add(left: Sum, right: Sum) -> Sum:
    return {key: left.get(key, 0) + right.get(key, 0) for key in left | right}


def subtract(left: Sum, right: Sum) -> Sum:
    return add(left, {key: -factor for key, factor in right.items()})


def constant_value(total: Sum) -> int | None:
    return None if any(factor for key, factor in total.items() if key) else total.get((), 0)


def as_size(total: Sum) -> Size:
    """The number, or the name of the open size, that a sum comes to."""
    match [(key, factor) for key, factor in total.items() if factor]:
        case [((str(name),), 1)]:
            return name
    return constant_value(total)


def unknowns(total: Sum) -> Iterator[Unknown]:
    return (unknown for key, factor in total.items() if factor for unknown in key)


def _multiply(left: Sum, right: Sum) -> Sum:
    product: Sum = collections.defaultdict(int)
    for (first, a), (second, b) in itertools.product(left.items(), right.items()):
        product[tuple(sorted(first + second, key=hash))] += a * b
    return dict(product)


def _is_short(total: Sum) -> bool:
    return max([len(total), *map(len, total)]) <= _MAX_LENGTH


def _picked(node: ir.Node, items: list[Sum] | None) -> list[Sum] | None:
    """What a Gather or Slice with constant positions takes from a vector."""
    if not items or rank_of(node.inputs[0]) != 1:
        return None
    if node.op_type == "Gather":
        indices = queries.constant(node.inputs[1])
        if indices is None or not ((-len(items) <= indices) & (indices < len(items))).all():
            return None
        return [items[index] for index in indices.ravel()]
    starts, ends = queries.integers(node, "starts", 1), queries.integers(node, "ends", 2)
    is_plain = queries.integers(node, "steps", 4) in ([], [1])
    return items[starts[0] : ends[0]] if starts and ends and is_plain else None
