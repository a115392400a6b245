"""Operators that cut, move or read axes."""

from __future__ import annotations

import collections
import math

import onnx_ir as ir

from rebatch.engine.builder import TO_THE_END
from rebatch.engine.call import required_integers
from rebatch.engine.decline import Decline
from rebatch.engine.lengths.pairing import to_fixed_size
from rebatch.engine.lengths.writer import INT64, Full, Length, Writer
from rebatch.graph import queries, sums, symbols
from rebatch.graph.queries import attribute
from rebatch.graph.shapes import Shape, Size


def slice_(w: Writer, node: ir.Node, x: Full, *_: Full | None) -> list[Full]:
    bounds = [value for value in node.inputs[1:3] if value is not None]
    starts, ends = (w.sums.of(queries.optional_input(node, k)) for k in (1, 2))
    if starts is None or ends is None:
        raise Decline("the number of its bounds is not known")
    axes = required_integers(node, "axes", 3) or range(len(starts))
    steps = required_integers(node, "steps", 4) or [1] * len(starts)
    for k, (signed, step, *totals) in enumerate(zip(axes, steps, starts, ends, strict=True)):
        axis, known = signed % x.rank, [sums.constant_value(total) for total in totals]
        if (known[0], step) == (0, 1) and (known[1] or 0) >= TO_THE_END:
            continue
        pairs = list(zip(bounds, known, strict=True))
        start, end = (
            w.cast(w.op("Gather", bound, k), INT64) if n is None else w.editor.constant(n)
            for bound, n in pairs
        )
        if axis in x.lengths or any(n is None and w.raggedness.differs(b) for b, n in pairs):
            x = _cut(w, x, axis, (start, end), totals, step)
        else:
            cut = w.op("Slice", x.value, w.vector([start]), w.vector([end]), [axis], [step])
            x = Full(cut, x.lengths)
    return [x]


def _cut(
    w: Writer,
    x: Full,
    axis: int,
    bounds: tuple[ir.Value, ir.Value],
    totals: list[sums.Sum],
    step: int,
) -> Full:
    """Cut one axis between bounds that differ between rows, or one that has a length already."""
    if not 0 < step < TO_THE_END:
        raise Decline("it runs backwards")
    size, extent = w.size(x, axis), w.extent(x, axis)
    start, end = (
        w.least(w.most(w.op("Add", n, w.op("Where", w.op("Less", n, 0), size, 0)), 0), size)
        for n in bounds
    )
    count = w.op("Div", w.op("Add", w.most(w.op("Sub", end, start), 0), step - 1), step)
    asked = sums.subtract(totals[1], totals[0])
    if is_short := 0 < (most := sums.constant_value(asked) or 0) < TO_THE_END:
        extent = w.least(extent, most)
    key = (x.shape[axis], step, *(frozenset(t for t in total.items() if t[1]) for total in totals))
    length = w.new_length(key, count, extent, asked if step == 1 else None)
    value = x.value
    if (sums.constant_value(totals[0]), step) != (0, 1) or is_short:
        index = w.op("Add", start, w.op("Mul", w.places(extent), step))
        value = w.take(value, axis, index, count, extent)
    return Full(value, x.lengths | {axis: length})


def gather(w: Writer, node: ir.Node, x: Full, indices: Full) -> list[Full]:
    axis = attribute(node, "axis", 0) % x.rank
    index = w.fill(indices, indices.lengths, 0)
    if length := x.lengths.get(axis):
        if indices.rank:
            raise Decline("it picks several places within a length")
        index = w.cast(index, INT64)
        index = w.op("Add", index, w.op("Where", w.op("Less", index, 0), length.count, 0))
        inside = w.op("And", w.op("Greater", index, -1), w.op("Less", index, length.count))
        w.require(length, node, inside)
        index = w.least(index, length.count)  # this only makes the check a part of the result
    lengths = {k + (indices.rank - 1) * (k > axis): n for k, n in x.lengths.items() if k != axis}
    lengths |= {axis + k: n for k, n in indices.lengths.items()}
    return [Full(w.like(node, x.value, index)[0], lengths)]


def split(w: Writer, node: ir.Node, x: Full, *sizes: Full | None) -> list[Full]:
    if attribute(node, "axis", 0) % x.rank in x.lengths or any(v and v.lengths for v in sizes):
        raise Decline("it splits a length")
    return [Full(value, x.lengths) for value in w.like(node, x.value, *node.inputs[1:])]


def transpose(w: Writer, node: ir.Node, x: Full) -> list[Full]:
    order = list(attribute(node, "perm") or range(x.rank)[::-1])
    return [Full(w.like(node, x.value)[0], {order.index(k): n for k, n in x.lengths.items()})]


def unsqueeze(w: Writer, node: ir.Node, x: Full, *_: Full | None) -> list[Full]:
    axes = required_integers(node, "axes", 1)
    rank = x.rank + len(axes)
    kept = [k for k in range(rank) if k not in axes and k - rank not in axes]
    value = w.like(node, x.value, *node.inputs[1:])[0]
    return [Full(value, {kept[k]: n for k, n in x.lengths.items()})]


def squeeze(w: Writer, node: ir.Node, x: Full, *_: Full | None) -> list[Full]:
    if not (axes := [axis % x.rank for axis in required_integers(node, "axes", 1)]):
        raise Decline("its rank depends on a length")
    x = Full(x.value, dict(x.lengths))
    for axis in sorted(x.lengths.keys() & axes):
        to_fixed_size(w, node, x, axis, 1)
    return [Full(w.like(node, x.value, *node.inputs[1:])[0], x.lengths_without(axes))]


def cast_like(w: Writer, node: ir.Node, x: Full, like: Full) -> list[Full]:
    return [Full(w.op("Cast", x.value, to=int(like.type), **node.attributes), x.lengths)]


def shape(w: Writer, node: ir.Node, x: Full) -> list[Full]:
    axes = range(x.rank)[attribute(node, "start", 0) : attribute(node, "end")]
    sizes = w.vector([w.size(x, axis) for axis in axes])
    return [Full(w.op("ReduceProd", sizes, keepdims=0) if node.op_type == "Size" else sizes)]


def _target(w: Writer, node: ir.Node, x: Full, target: Full) -> Shape:
    """The sizes that a node is given.

    PyTorch's newer exporter does not read a length from the shape, but repeats the Slice's bound.
    """
    sizes, totals = w.analysis.content(target.value), w.sums.of(target.value)
    if sizes is None or totals is None or target.lengths:
        raise Decline("its target is not known")
    for k in (k for k, size in enumerate(sizes) if size is None):
        for length in x.lengths.values():
            if length.asked and sums.constant_value(sums.subtract(totals[k], length.asked)) == 0:
                given = w.op("Gather", target.value, k)
                w.require(length, node, *(w.op("Equal", given, n) for n in (length.count, -1)))
                sizes[k] = length.name
                break
        else:
            raise Decline("a size in its target is not known")
    return sizes


def _held(w: Writer, x: Full, sizes: Shape) -> tuple[ir.Value, dict[int, Length]]:
    """These sizes at their full extent, and the lengths among them."""
    lengths = {k: w.known[size] for k, size in enumerate(sizes) if size in w.known}
    items: list[ir.Value | int] = []
    for k, size in enumerate(sizes):
        if k in lengths or isinstance(size, int):
            items.append(size if isinstance(size, int) else lengths[k].extent)
        elif size in x.shape:
            items.append(w.extent(x, x.shape.index(size)))
        else:
            raise Decline("a size in its target is not one of its operand's")
    return w.vector(items), lengths


def _between_lengths(w: Writer, sizes: Shape) -> list[object]:
    """The lengths in order, with the product of the sizes before, between and after them."""
    runs: list[list[Size]] = [[]]
    for size in sizes:
        if size in w.known:
            runs += [[size], []]
        else:
            runs[-1].append(size)
    fixed = (math.prod(size for size in run if isinstance(size, int)) for run in runs)
    named = (collections.Counter(s for s in run if not isinstance(s, int)) for run in runs)
    return list(zip(fixed, named, strict=True))


def reshape(w: Writer, node: ir.Node, x: Full, target: Full) -> list[Full]:
    allows_zero = bool(attribute(node, "allowzero"))
    sizes = symbols.reshaped(x.shape, _target(w, node, x, target), allows_zero)
    if not x.lengths or _between_lengths(w, sizes) != _between_lengths(w, x.shape):
        raise Decline("it merges a length with another axis, or divides it")
    held, lengths = _held(w, x, sizes)
    attributes = {"allowzero": 1} if w.editor.opset >= 14 and held.const_value is None else {}
    return [Full(w.op("Reshape", x.value, held, **attributes), lengths)]


def expand(w: Writer, node: ir.Node, x: Full, target: Full) -> list[Full]:
    sizes = _target(w, node, x, target)
    rank = max(x.rank, len(sizes))
    own, sizes = ([*[1] * (rank - len(s)), *s] for s in (x.shape, sizes))
    for pair in zip(own, sizes, strict=True):
        if 1 not in pair and pair[0] != pair[1] and not w.known.keys().isdisjoint(pair):
            raise Decline("it broadcasts a length to another size")
    held, lengths = _held(w, x, sizes)
    lengths |= {k + rank - x.rank: n for k, n in x.lengths.items()}
    return [Full(w.like(node, x.value, held)[0], lengths)]


def constant_of_shape(w: Writer, node: ir.Node, target: Full) -> list[Full]:
    held, lengths = _held(w, target, _target(w, node, target, target))
    return [Full(w.like(node, held)[0], lengths)]


def range_(w: Writer, node: ir.Node, *inputs: Full) -> list[Full]:
    match [w.analysis.content(x.value) for x in inputs]:
        case [[0], [str(name)], [1]] if name in w.known:
            return [Full(w.places(w.known[name].extent), {0: w.known[name]})]
    raise Decline("it does not count the places of a length")
