"""Find two sizes in a graph that have to be equal and are not."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import ancestors
from rebatch.graph.shapes import fixed_shape_of

_BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "PRelu"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
}


@dataclass(frozen=True)
class Conflict:
    node: ir.Node
    place: tuple[int, int]  # the numbers of the node and of its pair of sizes
    gap: int  # the difference between the two sizes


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
        trans_a, trans_b = (queries.attribute(node, name, 0) for name in ("transA", "transB"))
        yield first[1 - trans_a], second[trans_b]
    elif op == "Conv" and len(first) == len(second) > 2:
        yield first[1], second[1] * queries.attribute(node, "group", 1)
    elif op == "Concat" and all(map(math.prod, shapes)):  # an empty operand may have any shape
        axis = queries.attribute(node, "axis", 0) % len(first)
        for other in shapes[1:]:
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
