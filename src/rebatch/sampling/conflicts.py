"""Find two sizes in a graph that have to be equal and are not, and input sizes that mend that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import ancestors
from rebatch.graph.shapes import fixed_shape_of
from rebatch.sampling.sizes import Dimension, Shapes, with_size

_BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "PRelu"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
}
_MAX_STEPS = 4  # towards one solution, since strides make a size only roughly linear
_MAX_SIZE = 1 << 20


@dataclass(frozen=True)
class Conflict:
    node: ir.Node
    place: tuple[int, int]  # the numbers of the node and of its pair of sizes
    gap: int  # the difference between the two sizes

    def is_fed_by(self, name: str) -> bool:
        return name in inputs_of(self.node)


def inputs_of(node: ir.Node) -> set[str]:
    """The graph inputs whose values or shapes reach a node."""
    read = (value for n in ancestors([node], queries.operands) for value in queries.operands(n))
    return {value.name or "" for value in read if value.is_graph_input()}


def first_conflict(graph: ir.Graph) -> Conflict | None:
    """`graph` must have its shapes inferred. A branch counts only if it is certain to run."""
    for number, node in enumerate(_running(graph)):
        for k, (first, second) in enumerate(_pairs(node)):
            if first != second:
                return Conflict(node, (number, k), first - second)
    return None


def _running(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        if (branch := queries.taken_branch(node)) is not None:
            yield from _running(branch)
        yield node


def _pairs(node: ir.Node) -> Iterator[tuple[int, int]]:
    """The sizes that an operator needs to be equal."""
    op = queries.operator(node)
    shapes = [shape for shape in map(fixed_shape_of, node.inputs) if shape is not None]
    if op in _BROADCASTING:
        for left, right in itertools.combinations(shapes, 2):
            yield from _broadcast_pairs(left, right)
    if len(shapes) < 2 or None in map(fixed_shape_of, node.inputs[:2]) or not shapes[0]:
        return
    first, second = shapes[:2]
    given = queries.constant(node.inputs[1]) if op in ("Reshape", "Expand", "Split") else None
    sizes = [] if given is None else [int(size) for size in given.ravel()]
    if op == "MatMul" and second:
        yield first[-1], second[-min(len(second), 2)]
    elif op == "Gemm" and len(first) == len(second) == 2:
        across, down = (queries.attribute(node, name, 0) for name in ("transA", "transB"))
        yield first[1 - across], second[down]
    elif op == "Conv" and len(first) == len(second) > 2:
        yield first[1], second[1] * queries.attribute(node, "group", 1)
    elif op == "Concat":
        axis = queries.attribute(node, "axis", 0) % len(first)
        for other in shapes[1:] if all(map(math.prod, shapes)) else ():
            yield from (p for k, p in enumerate(zip(first, other, strict=False)) if k != axis)
    elif op == "Reshape" and sizes and min(sizes) >= 0:
        kept = (size or old for size, old in itertools.zip_longest(sizes, first[: len(sizes)]))
        yield math.prod(first), math.prod(size or 0 for size in kept)
    elif op == "Expand":
        yield from _broadcast_pairs(first, sizes)
    elif op == "Split" and sizes:
        yield first[queries.attribute(node, "axis", 0) % len(first)], sum(sizes)


def _broadcast_pairs(left: Sequence[int], right: Sequence[int]) -> Iterator[tuple[int, int]]:
    for pair in zip(reversed(left), reversed(right), strict=False):
        yield (1, 1) if 1 in pair else pair


def resolved(
    shapes: Shapes,
    groups: Sequence[list[Dimension]],
    conflict_at: Callable[[Shapes], Conflict | None],
    additive: bool,
) -> Shapes | None:
    """Mend one conflict after another, each by changing one group of open dimensions.

    If `additive`, a size must enter its conflict as a plain term, so that the graph states it.
    """
    while (conflict := conflict_at(shapes)) is not None:
        # Later inputs first, since a cache or a mask usually follows the data that it belongs to.
        suspects = [g for g in reversed(groups) if any(conflict.is_fed_by(x) for x, _ in g)]
        tries = (_solved(shapes, group, conflict, conflict_at, additive) for group in suspects)
        if (better := next(filter(None, tries), None)) is None:
            return None
        shapes = better
    return shapes


def _solved(
    shapes: Shapes,
    group: list[Dimension],
    conflict: Conflict,
    conflict_at: Callable[[Shapes], Conflict | None],
    additive: bool,
) -> Shapes | None:
    """Find the size of one group at which the gap closes, by the secant method."""
    before, gap = shapes[group[0][0]][group[0][1]], conflict.gap
    size = before + abs(gap) if additive else 2 * before
    for _ in range(2 if additive else _MAX_STEPS):
        found = conflict_at(tried := with_size(shapes, group, size))
        if found is None or found.place > conflict.place:
            return tried
        if found.place < conflict.place or found.gap == gap:
            return None
        slope = (found.gap - gap) / (size - before)
        before, gap, size = size, found.gap, size - round(found.gap / slope)
        if size == before or not 0 < size <= _MAX_SIZE or (additive and abs(slope) != 1):
            return None
    return None
