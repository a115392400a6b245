"""Windows: sizes that stay fixed although their bounds move, as in `x[t : t + 4]`."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries, sums
from rebatch.graph.dependence import reachable, sources_with_results
from rebatch.graph.operators import RESHAPING
from rebatch.graph.queries import operator
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import Shape, Size, ValueShapes, shape_of
from rebatch.graph.sums import Sum, Sums

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Sum", "Where", "And", "Or"}
# Along an axis that these keep, each position of the result is computed from that position alone.
_POSITION_BY_POSITION = {
    *_BROADCASTING,
    *("Identity", "Cast", "Squeeze", "Unsqueeze", "Transpose", "Concat", "MatMul", "Slice"),
    *("Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Exp", "Sin", "Cos"),
}
_KEEPS_SIZES = {
    *RESHAPING,
    *("Cast", "Transpose", "Concat"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Clip", "Exp"),
    *("MatMul", "Gemm"),
}
_MAX_DEPTH = 12


@dataclass(frozen=True)
class Window:
    """A Slice, Pad or Range whose result is taken to have the same shape for all rows.

    Nothing proves that, so the batched graph checks it.
    """

    sizes: dict[int, int]  # the fixed lengths, by axis
    repeats: frozenset[int] = frozenset()  # the axes on which its uses broadcast a single element
    can_be_padded: bool = False  # whether `pad_ragged` would allow rows that are cut short


def proven_sizes(node: ir.Node) -> dict[int, int]:
    """The sizes, by axis, that a Slice or Pad returns whatever its computed bounds are."""
    is_computed = any(value.const_value is None for value in _bounds(node))
    if not is_computed or node.op_type == "Range" or not (shape := shape_of(node.inputs[0])):
        return {}
    if node.op_type == "Pad":
        return _padded_sizes(node, shape)
    found = {}
    for axis, size, start, end, step in _cuts(node, Sums()):
        first, last = sums.constant_value(start), sums.constant_value(end)
        if isinstance(size, int) and step > 0 and first is not None and last is not None:
            found[axis] = len(range(size)[first:last:step])
    return found


def find_windows(
    graph: ir.Graph,
    raggedness: Raggedness,
    sizes_in: Callable[[ir.Value], Shape | None],
    declared: ValueShapes,
    pad_ragged: bool,
) -> dict[ir.Node, Window]:
    """Nodes with a ragged result that need not have one. With them, more may be found.

    Slice shortens a window that reaches past the tensor's end. So it is taken only if such a row
    has no batched result anyway, or has the right one. An output that is padded stays padded.
    """
    outputs, found = {value: declared.get(value) for value in graph.outputs}, {}
    for node in filter(raggedness.may_cause, queries.nested(graph)):
        if sizes := _required_sizes(node, outputs, raggedness):
            found[node] = Window(sizes, _repeats(node, sizes))
    if found:  # these come first, because they may keep another window from reaching an output
        return found
    arithmetic = Sums(sums.ARITHMETIC, sizes_in)
    behind_outputs = _ragged_behind_outputs(graph, raggedness)
    for node in dict.fromkeys(raggedness.causes.values()):
        reaches_output = not behind_outputs.isdisjoint(node.outputs)
        lengths = _common_lengths(node, arithmetic, raggedness)
        if lengths is None or (reaches_output and pad_ragged):
            continue
        repeats = _repeats(node, lengths)
        if node.op_type == "Range" or reaches_output or (lengths and repeats == set(lengths)):
            found[node] = Window(_fixed(lengths), repeats, can_be_padded=reaches_output)
    return found


def _required_sizes(node: ir.Node, outputs: ValueShapes, raggedness: Raggedness) -> dict[int, int]:
    """The sizes that the file declares for a Slice or Pad, or that its uses cannot do without."""
    is_moving = operator(node) != "Range" and any(map(raggedness.differs, _bounds(node)))
    if not is_moving or not (shape := shape_of(node.inputs[0])):
        return {}
    declared = outputs.get(node.outputs[0]) or []
    sizes = _fixed(dict(enumerate(declared)))
    if len(sizes) == len(declared) == len(shape):
        return sizes
    lengths = _fixed(_common_lengths(node, Sums(), raggedness) or {})
    sizes = {axis: length for axis, length in lengths.items() if isinstance(shape[axis], int)}
    return sizes if sizes and _needs_full_window(node, outputs) else {}


def _fixed(sizes: Mapping[int, Size]) -> dict[int, int]:
    return {axis: size for axis, size in sizes.items() if isinstance(size, int)}


def _bounds(node: ir.Node) -> list[ir.Value]:
    places = {"Slice": slice(1, 3), "Pad": slice(1, 2), "Range": slice(2)}
    listed = node.inputs[places.get(operator(node), slice(0))]
    return [value for value in listed if value is not None]


def _padded_sizes(node: ir.Node, shape: Shape) -> dict[int, int]:
    pads, axes = Sums().of(node.inputs[1]), queries.integers(node, "axes", 3)
    if pads is None or axes is None:
        return {}
    axes = [axis % len(shape) for axis in axes] or list(range(len(shape)))
    found = {}
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size, added = shape[axis], sums.constant_value(sums.add(before, after))
        if isinstance(size, int) and added is not None:
            found[axis] = size + added
    return found


def _cuts(node: ir.Node, arithmetic: Sums) -> Iterator[tuple[int, Size, Sum, Sum, int]]:
    """The axis, its size, the start, the end and the step of each cut of a Slice or Range."""
    shape: Shape | None
    axes: list[int] | None
    if len(bounds := _bounds(node)) != 2:
        return
    if node.op_type == "Range":
        axes, shape, delta = [0], [None], queries.constant(node.inputs[2])
        is_whole = node.outputs[0].dtype in sums.INTEGERS
        steps = [int(delta.item())] if delta is not None and is_whole else None
    else:
        shape = shape_of(node.inputs[0])
        axes, steps = queries.integers(node, "axes", 3), queries.integers(node, "steps", 4)
    starts, ends = map(arithmetic.of, bounds)
    if not starts or not ends or not shape or axes is None or steps is None:
        return
    for k, (start, end) in enumerate(zip(starts, ends, strict=False)):
        axis = (axes[k] if axes else k) % len(shape)
        yield axis, shape[axis], start, end, steps[k] if steps else 1


def _common_lengths(
    node: ir.Node, arithmetic: Sums, raggedness: Raggedness
) -> dict[int, Size] | None:
    """The length on each axis along which the window moves, if all rows ask for the same."""
    cuts = list(_cuts(node, arithmetic))
    lengths: dict[int, Size] = {}
    for axis, size, start, end, step in cuts:
        span = sums.subtract(end, start)
        if step < 1 or _differs(span, raggedness):
            return None
        if _differs(start, raggedness):
            length = sums.as_size(span)
            if isinstance(length, int):
                is_possible = length > 0 and not (isinstance(size, int) and length > size)
                lengths[axis] = -(-length // step) if is_possible else None
            else:
                lengths[axis] = length if step == 1 else None
    return lengths if cuts else None


def _differs(total: Sum, raggedness: Raggedness) -> bool:
    return any(
        raggedness.size_differs(x) if isinstance(x, str) else raggedness.differs(x[0])
        for x in sums.unknowns(total)
    )


def _needs_full_window(node: ir.Node, outputs: Container[ir.Value]) -> bool:
    """Whether a window that is too short would fail a Reshape or make an output ragged."""
    frontier = [node.outputs[0]]
    for _ in range(_MAX_DEPTH):
        users = {use.node for value in frontier for use in value.uses()}
        if any(value in outputs for value in frontier) or any(map(_fixes_sizes, users)):
            return True
        frontier = [user.outputs[0] for user in users if operator(user) in _KEEPS_SIZES]
    return False


def _fixes_sizes(node: ir.Node) -> bool:
    target = queries.constant(node.inputs[1]) if operator(node) == "Reshape" else None
    return target is not None and bool((target > 0).all())


def _ragged_behind_outputs(graph: ir.Graph, raggedness: Raggedness) -> set[ir.Value]:
    """The ragged values that pass their raggedness on to an output."""

    def passing_on(value: ir.Value) -> list[ir.Value]:
        # A ragged size is also passed on as a number, from a Shape to a Reshape.
        sources = sources_with_results(value)
        return [v for v in sources if v in raggedness.causes or v.dtype == ir.DataType.INT64]

    return set(reachable((v for v in graph.outputs if v in raggedness.causes), passing_on))


def _repeats(node: ir.Node, lengths: Mapping[int, Size]) -> frozenset[int]:
    return frozenset(k for k, size in lengths.items() if _is_broadcast(node.outputs[0], k, size))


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
            name, result = operator(user), user.outputs[0]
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
