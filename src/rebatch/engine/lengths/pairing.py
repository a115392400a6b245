"""Operators that pair the axes of several operands, whose lengths may differ."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Sequence

import onnx_ir as ir

from rebatch.engine.decline import Decline
from rebatch.engine.lengths.writer import Full, Length, Writer
from rebatch.graph import einsum as equations
from rebatch.graph import queries
from rebatch.graph.queries import attribute

Labels = Sequence[Hashable]  # one for each axis; axes with the same label are paired


def align(
    w: Writer,
    node: ir.Node,
    operands: Sequence[Full],
    labels: Sequence[Labels],
    strict: Collection[Hashable] = (),
) -> tuple[list[Full], dict[Hashable, Length]]:
    """Give paired axes one extent and one length. The `strict` ones do not broadcast."""
    found = [Full(x.value, dict(x.lengths)) for x in operands]
    paired: dict[Hashable, list[tuple[Full, int]]] = {}
    for x, own in zip(found, labels, strict=True):
        for axis, label in enumerate(own):
            if label in strict or x.shape[axis] != 1:
                paired.setdefault(label, []).append((x, axis))
    common = {}
    for label, axes in paired.items():
        lengths = list(dict.fromkeys(x.lengths[k] for x, k in axes if k in x.lengths))
        sizes = {x.shape[k] for x, k in axes if k not in x.lengths}
        if lengths and sizes:
            if len(sizes) > 1 or not isinstance(size := sizes.pop(), int):
                raise Decline("a length meets an open size")
            for x, axis in axes:
                if axis in x.lengths:
                    to_fixed_size(w, node, x, axis, size, broadcasts=label not in strict)
        elif lengths:
            join = functools.partial(_equal if label in strict else _broadcast, w, node)
            common[label] = length = functools.reduce(join, lengths)
            for x, axis in axes:
                if x.lengths[axis] is not length:
                    x.value = (_cut if label in strict else _stretched)(w, x, axis, length.extent)
                    x.lengths[axis] = length
    return found, common


def to_fixed_size(
    w: Writer, node: ir.Node, x: Full, axis: int, size: int, broadcasts: bool = False
) -> None:
    length = x.lengths[axis]
    allowed = [size, 1] if broadcasts else [size]
    w.require(length, node, *(w.op("Equal", length.count, n) for n in allowed))
    x.value = _stretched(w, x, axis, w.editor.constant(size))
    del x.lengths[axis]


def _equal(w: Writer, node: ir.Node, a: Length, b: Length) -> Length:
    both = w.new_length((node, a, b), a.count, w.least(a.extent, b.extent), a.asked)
    w.require(both, node, w.op("Equal", a.count, b.count))
    return both


def _broadcast(w: Writer, node: ir.Node, a: Length, b: Length) -> Length:
    is_single = [w.op("Equal", length.count, 1) for length in (a, b)]
    # An axis with the extent 0 has no place to repeat, and leaves the result empty.
    extent = w.op("Mul", w.most(a.extent, b.extent), w.least(w.least(a.extent, b.extent), 1))
    count = w.op("Where", is_single[0], b.count, a.count)
    both = w.new_length((node, a, b), count, extent, a.asked)
    w.require(both, node, w.op("Equal", a.count, b.count), *is_single)
    return both


def _cut(w: Writer, x: Full, axis: int, extent: ir.Value) -> ir.Value:
    old, new = (queries.constant(size) for size in (w.extent(x, axis), extent))
    if old is not None and old == new:
        return x.value
    return w.op("Slice", x.value, [0], w.vector([extent]), [axis])


def _stretched(w: Writer, x: Full, axis: int, extent: ir.Value) -> ir.Value:
    """The first place is repeated beyond the length, which broadcasts a length of 1."""
    return w.take(x.value, axis, w.places(extent), x.lengths[axis].count, extent)


def _on(labels: Labels, lengths: dict[Hashable, Length]) -> dict[int, Length]:
    return {axis: lengths[label] for axis, label in enumerate(labels) if label in lengths}


def elementwise(w: Writer, node: ir.Node, *inputs: Full | None) -> list[Full]:
    given = [x for x in inputs if x is not None]
    operands, common = align(w, node, given, [range(-x.rank, 0) for x in given])
    rank = max(x.rank for x in operands)
    lengths = _on(range(-rank, 0), common)
    values = [x.value for x in operands]
    if node.op_type in ("Div", "Mod") and not operands[1].type.is_floating_point():
        # An integer division fails on a 0, and on the lowest number over -1.
        missing = list(range(rank - operands[1].rank))
        divisor = w.op("Unsqueeze", values[1], axes=missing) if missing else values[1]
        values[1] = w.fill(Full(divisor), lengths, 1)
    results = w.like(node, *(None if x is None else values.pop(0) for x in inputs))
    return [Full(value, lengths) for value in results]


def _contract(
    w: Writer,
    node: ir.Node,
    inputs: Sequence[Full],
    labels: Sequence[Labels],
    result: Labels,
    factors: int = 2,
) -> list[Full]:
    """Each factor gets zeros beyond a length that is summed over, since 0 times NaN is NaN."""
    operands, common = align(w, node, inputs, labels, strict=["inner"])
    summed = {label: length for label, length in common.items() if label not in result}
    values = [x.value for x in operands]
    for k, own in enumerate(labels[:factors]):
        if len(set(own)) < len(own) or not summed.keys() <= set(own):
            raise Decline("it takes a diagonal, or a factor lacks an axis that is summed over")
        values[k] = w.fill(operands[k], _on(own, summed), 0)
    return [Full(w.like(node, *values)[0], _on(result, common))]


def matmul(w: Writer, node: ir.Node, a: Full, b: Full) -> list[Full]:
    left: list[Hashable] = [*range(2 - a.rank, 0), *["row"] * (a.rank > 1), "inner"]
    right: list[Hashable] = [*range(2 - b.rank, 0), "inner", *["column"] * (b.rank > 1)]
    kept = [label for label in ("row", "column") if label in left + right]
    return _contract(w, node, [a, b], [left, right], [*range(2 - max(a.rank, b.rank), 0), *kept])


def gemm(w: Writer, node: ir.Node, a: Full, b: Full, c: Full | None = None) -> list[Full]:
    if c is not None and (c.lengths or any(size != 1 for size in c.shape[:-1])):
        raise Decline("its bias is a matrix")
    left = ["row", "inner"][:: -1 if attribute(node, "transA") else 1]
    right = ["inner", "column"][:: -1 if attribute(node, "transB") else 1]
    result = ["row", "column"]
    if c is None:
        return _contract(w, node, [a, b], [left, right], result)
    return _contract(w, node, [a, b, c], [left, right, result[2 - c.rank :]], result)


def einsum(w: Writer, node: ir.Node, *inputs: Full) -> list[Full]:
    terms, output = equations.subscripts(node)
    unnamed = [x.rank - len(t) + 3 if "." in t else 0 for x, t in zip(inputs, terms, strict=True)]
    labels = list(map(equations.labels, terms, unnamed))
    return _contract(w, node, inputs, labels, equations.labels(output, max(unnamed)), len(inputs))


def concat(w: Writer, node: ir.Node, *inputs: Full) -> list[Full]:
    rank = inputs[0].rank
    axis = attribute(node, "axis") % rank
    labels = [[(k,) if at == axis else at for at in range(rank)] for k in range(len(inputs))]
    parts, common = align(w, node, inputs, labels, strict=range(rank))
    whole, lengths = w.like(node, *(x.value for x in parts))[0], _on(range(rank), common)
    if not any(axis in x.lengths for x in parts):
        return [Full(whole, lengths)]
    # Close the gaps: a place behind a part's length skips the rest of that part.
    extent = w.extent(Full(whole), axis)
    index = places = w.places(extent)
    count = w.editor.constant(0)
    for x in parts:
        count = w.op("Add", count, w.size(x, axis))
        if axis in x.lengths:
            gap = w.op("Sub", w.extent(x, axis), w.size(x, axis))
            index = w.op("Add", index, w.op("Where", w.op("Less", places, count), 0, gap))
    length = w.new_length(("Concat", *(x.shape[axis] for x in parts)), count, extent)
    return [Full(w.take(whole, axis, index, count, extent), lengths | {axis: length})]


def scatter_nd(w: Writer, node: ir.Node, x: Full, indices: Full, updates: Full) -> list[Full]:
    """A place beyond a length repeats the first write. Without one, it writes back what it read."""
    listed = indices.rank - 1
    labels = [[*range(listed), "place"], range(updates.rank)]
    (indices, updates), common = align(w, node, [indices, updates], labels, strict=range(listed))
    if x.lengths or not common.keys() <= set(range(listed)):
        raise Decline("it writes into a value with a length")
    if common and attribute(node, "reduction", "none") != "none":
        raise Decline("a repeated write would count twice")
    for axis, length in indices.lengths.items():
        for part in (indices, updates):
            part.value = _stretched(w, part, axis, length.extent)
    index, written = indices.value, updates.value
    if common:
        counts = (length.count for length in common.values())
        writes = w.op("Greater", functools.reduce(w.least, counts), 0)
        index = w.select(writes, index, w.editor.constant(0))
        written = w.select(writes, written, w.op("GatherND", x.value, index))
    return [Full(w.like(node, x.value, index, written)[0])]
