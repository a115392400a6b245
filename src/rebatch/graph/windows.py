"""Sizes that stay fixed although their bounds move, as in `x[t : t + 4]`."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import depends_on
from rebatch.graph.operators import RESHAPING
from rebatch.graph.queries import operator
from rebatch.graph.shapes import Dims, dims_of, fully_fixed
from rebatch.graph.sums import Sum, Sums, add, constant_value, subtract

_KEEPS_SIZES = {
    *RESHAPING,
    *("Cast", "Transpose", "Concat"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Clip", "Exp"),
    *("MatMul", "Gemm"),
}
_MAX_DEPTH = 12


@dataclass(frozen=True)
class Window:
    """A Slice or Range whose result is taken to have the same shape for all rows."""

    sizes: dict[int, int]  # the fixed lengths, by axis
    repeats: frozenset[int] = frozenset()  # the axes on which its uses broadcast a single element
    can_be_padded: bool = False  # whether `pad_ragged` would allow rows that are cut short


def proven_sizes(node: ir.Node) -> dict[int, int]:
    """The sizes, by axis, that a Slice or Pad returns whatever its computed bounds are."""
    if not (shape := _windowed_shape(node)):
        return {}
    if node.op_type == "Pad":
        return _padded_sizes(node, shape)
    return {
        axis: len(range(size)[first:last:step])
        for axis, size, start, end, step in _sliced_axes(node, shape)
        if (first := constant_value(start)) is not None
        and (last := constant_value(end)) is not None
    }


def assumed_sizes(
    node: ir.Node, declared: Mapping[ir.Value, Dims], per_row_inputs: Container[ir.Value]
) -> dict[int, int]:
    """The sizes, by axis, that rows with bounds of their own must have in common to be batched.

    Shared bounds need no assumption: whatever size they give is the same for all rows.
    """
    shape = _windowed_shape(node)
    if not shape or not depends_on(_bounds(node), per_row_inputs):
        return {}
    declared_sizes = fully_fixed(declared.get(node.outputs[0]))
    if declared_sizes is not None and len(declared_sizes) == len(shape):
        return dict(enumerate(declared_sizes))
    if node.op_type == "Pad" or not _needs_full_window(node, declared):
        return {}
    return {
        axis: -(-length // step)
        for axis, size, start, end, step in _sliced_axes(node, shape)
        if constant_value(start) is None
        and 0 < (length := constant_value(subtract(end, start)) or 0) <= size
    }


def _bounds(node: ir.Node) -> list[ir.Value]:
    listed = node.inputs[1 : {"Slice": 3, "Pad": 2}.get(node.op_type, 1)]
    return [value for value in listed if value is not None]


def _windowed_shape(node: ir.Node) -> Dims | None:
    """The input's shape, if this is a Slice or Pad with a bound that is computed."""
    is_computed = any(value.const_value is None for value in _bounds(node))
    return dims_of(node.inputs[0]) if is_computed else None


def _padded_sizes(node: ir.Node, shape: Dims) -> dict[int, int]:
    pads, axes = Sums().of(node.inputs[1]), queries.integers(node, "axes", 3)
    if pads is None or axes is None:
        return {}
    axes = [axis % len(shape) for axis in axes] or list(range(len(shape)))
    found = {}
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size, added = shape[axis], constant_value(add(before, after))
        if size is not None and added is not None:
            found[axis] = size + added
    return found


def _sliced_axes(node: ir.Node, shape: Dims) -> Iterator[tuple[int, int, Sum, Sum, int]]:
    """The axis, its size, the start, the end and the step of each forward cut of a fixed axis."""
    starts, ends = Sums().of(node.inputs[1]), Sums().of(node.inputs[2])
    axes, steps = queries.integers(node, "axes", 3), queries.integers(node, "steps", 4)
    if starts is None or ends is None or axes is None or steps is None:
        return
    for k, (start, end) in enumerate(zip(starts, ends, strict=False)):
        axis, step = (axes[k] if axes else k) % len(shape), steps[k] if steps else 1
        if (size := shape[axis]) is not None and step > 0:
            yield axis, size, start, end, step


def _needs_full_window(node: ir.Node, outputs: Mapping[ir.Value, Dims]) -> bool:
    """Whether a window that is too short would fail a Reshape or make an output ragged.

    Slice shortens a window that reaches past the tensor's end. Its length may be taken as fixed
    only if such a row has no batched result anyway.
    """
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
