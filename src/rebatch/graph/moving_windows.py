"""Find the windows that look ragged, but have one length at each row's own offset.

`windows.py` decides from a node's surroundings while shapes are inferred. The windows here need
the whole graph's shapes: their length may be open, as in `table[t : t + x.shape[1]]`.
"""

from __future__ import annotations

from collections.abc import Callable, Container

import onnx_ir as ir

from rebatch.graph import queries, sums
from rebatch.graph.dependence import depends_on
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import Shape, Size, shape_of
from rebatch.graph.windows import Window

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Where", "And", "Or"}
# Along an axis that these keep, each position of the result is computed from that position alone.
_POSITION_BY_POSITION = {
    *_BROADCASTING,
    *("Identity", "Cast", "Squeeze", "Unsqueeze", "Transpose", "Concat", "MatMul", "Slice"),
    *("Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Exp", "Sin", "Cos"),
}


def find_windows(
    graph: ir.Graph,
    raggedness: Raggedness,
    sizes_in: Callable[[ir.Value], Shape | None],
    pad_ragged: bool,
) -> dict[ir.Node, Window]:
    """The Slice and Range nodes that cause raggedness and need not.

    Slice shortens a window that reaches past the tensor's end. So it is taken only if such a row
    has no batched result anyway, or has the right one. An output that is padded stays padded.
    """
    arithmetic, found = sums.Sums(sums.ARITHMETIC, sizes_in), {}
    behind_outputs = _ragged_behind_outputs(graph, raggedness)
    for node in dict.fromkeys(raggedness.causes.values()):
        reaches_output = not behind_outputs.isdisjoint(node.outputs)
        if queries.operator(node) not in ("Slice", "Range") or (reaches_output and pad_ragged):
            continue
        if (lengths := _common_lengths(node, arithmetic, raggedness)) is None:
            continue
        repeats = {k for k, size in lengths.items() if _is_broadcast(node.outputs[0], k, size)}
        if node.op_type == "Range" or reaches_output or (lengths and repeats == set(lengths)):
            fixed = {axis: size for axis, size in lengths.items() if isinstance(size, int)}
            found[node] = Window(fixed, frozenset(repeats), can_be_padded=reaches_output)
    return found


def _ragged_behind_outputs(graph: ir.Graph, raggedness: Raggedness) -> set[ir.Value]:
    """The ragged values that pass their raggedness on to an output."""
    pending = [value for value in graph.outputs if value in raggedness.causes]
    seen = set(pending)
    while pending:
        if (node := pending.pop().producer()) is not None:
            results = [value for body in queries.subgraphs(node) for value in body.outputs]
            read = {*queries.operands(node), *results} - seen
            # A ragged size is also passed on as a number, from a Shape to a Reshape.
            unseen = {v for v in read if v in raggedness.causes or v.dtype == ir.DataType.INT64}
            pending += unseen
            seen |= unseen
    return seen


def _common_lengths(
    node: ir.Node, arithmetic: sums.Sums, raggedness: Raggedness
) -> dict[int, Size] | None:
    """The length on each axis along which the window moves, if all rows ask for the same."""
    shape: list[Size] | None
    axes: list[int] | None
    if node.op_type == "Range":
        bounds, axes, shape = node.inputs[:2], [0], [None]
        delta = queries.constant(node.inputs[2])
        is_whole = node.outputs[0].dtype in sums.INTEGERS
        steps = [int(delta.item())] if delta is not None and is_whole else None
    else:
        bounds, shape = node.inputs[1:3], shape_of(node.inputs[0])
        axes, steps = queries.integers(node, "axes", 3), queries.integers(node, "steps", 4)
    starts, ends = map(arithmetic.of, bounds)
    if not starts or not ends or not shape or axes is None or steps is None:
        return None
    lengths: dict[int, Size] = {}
    for k, (start, end) in enumerate(zip(starts, ends, strict=False)):
        axis, step = (axes[k] if axes else k) % len(shape), steps[k] if steps else 1
        span = sums.subtract(end, start)
        if step < 1 or _differs(span, raggedness):
            return None
        if _differs(start, raggedness):
            length, size = sums.as_size(span), shape[axis]
            if isinstance(length, int):
                is_possible = length > 0 and not (isinstance(size, int) and length > size)
                lengths[axis] = -(-length // step) if is_possible else None
            else:
                lengths[axis] = length if step == 1 else None
    return lengths


def _differs(total: sums.Sum, raggedness: Raggedness) -> bool:
    return any(
        raggedness.size_differs(x) if isinstance(x, str) else raggedness.differs(x[0])
        for x in sums.unknowns(total)
    )


def is_broadcast_at_once(window: ir.Value, axis: int, windows: Container[ir.Value]) -> bool:
    """Whether every use pairs a fixed axis with one of its length that is not from `windows`."""
    shape = shape_of(window) or []
    place = slice(len(shape) - axis - 1, len(shape) - axis)

    def is_full(other: ir.Value | None) -> bool:
        fits = (shape_of(other) or [])[::-1][place] == [shape[axis]]
        return fits and other is not None and not depends_on([other], windows)

    return not window.is_graph_output() and all(
        queries.operator(use.node) in _BROADCASTING and any(map(is_full, use.node.inputs))
        for use in window.uses()
    )


def _is_broadcast(window: ir.Value, axis: int, length: Size) -> bool:
    """Whether every use stretches a window of one element to its full `length`."""
    if length is None or not (shape := shape_of(window)):
        return False
    own, pending, seen = shape[axis], [window], {window}
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return False
        for user in (use.node for use in value.uses()):
            name, result = queries.operator(user), user.outputs[0]
            if name in _BROADCASTING and _meets(user, value, own, length):
                continue
            if name not in _POSITION_BY_POSITION or (shape_of(result) or []).count(own) != 1:
                return False
            if name == "Concat" and not all(own in (shape_of(v) or ()) for v in user.inputs):
                return False
            if result not in seen:
                seen.add(result)
                pending.append(result)
    return True


def _meets(user: ir.Node, value: ir.Value, own: Size, length: Size) -> bool:
    """Whether an operand has the size `length` where `value` has the size `own`."""
    from_end = (shape_of(value) or [])[::-1].index(own)
    others = ((shape_of(other) or [])[::-1] for other in user.inputs)
    return any(shape[from_end : from_end + 1] == [length] for shape in others)
