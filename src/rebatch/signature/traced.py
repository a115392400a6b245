"""Recognise, without running it, a model that was traced at a batch above 1."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.shapes import ValueShapes, dims_of
from rebatch.results import AxisChoice
from rebatch.signature.axes import integer_axes
from rebatch.signature.trace import RECURRENT, Trace, batch_axes

NEW_AXIS = AxisChoice(axis="new", reason="the model was traced at a batch above 1", basis="traced")
_IMAGE_RANK = 4
# These also multiply the tokens of one row, so their batch axis says nothing about the model's.
_NOT_ONLY_ROWS = ("Gemm", "NonMaxSuppression")


@dataclass(frozen=True)
class Traced:
    """The input and axis that seem to hold the batch."""

    name: str
    axis: int
    size: int


def may_be_traced(graph: ir.Graph, declared: ValueShapes) -> bool:
    """A test that needs no inferred shapes. Only a recurrent layer casts doubt on a leading 1."""
    first = declared[graph.inputs[0]] if graph.inputs else None
    if not first or len(first) < 2:
        return False
    return first[0] != 1 or any(queries.operator(node) in RECURRENT for node in graph)


def units_are_no_batch(
    graph: ir.Graph, declared: ValueShapes, axes: Mapping[ir.Value, int]
) -> bool:
    """Whether the chosen `axes` only count a single channel, direction or time step.

    The graph must hold inferred shapes.
    """
    if any((declared[value] or [])[axis] != 1 for value, axis in axes.items()):
        return False
    trace = Trace(graph, axes.items())
    if trace.required:
        return False
    first = graph.inputs[0]
    shape = declared[first] or []
    for node, axes_of_node, size in _frozen_nodes(graph):
        if size not in shape:
            continue
        arrived = trace.arriving_at(queries.optional_input(node, k) for k in axes_of_node)
        if axes.get(first) != 0 and arrived:
            return True
        if queries.operator(node) in RECURRENT and arrived & trace.arriving_at([first]):
            return True
    # Grey images that are flattened, or reshaped from channels last, leave no trail to follow.
    outputs = [declared.get(value) or dims_of(value) or [] for value in graph.outputs]
    return (
        len(shape) == _IMAGE_RANK
        and axes.get(first) in (1, 3)
        and isinstance(shape[0], int)
        and shape[0] > 1
        and all(0 < len(output) < _IMAGE_RANK and output[0] == shape[0] for output in outputs)
    )


def traced_batch(
    graph: ir.Graph, declared: ValueShapes, inputs: Mapping[ir.Value, AxisChoice]
) -> Traced | None:
    """Where the batch seems to be, if rebatch has put a new axis in front of every input."""
    if integer_axes(inputs):
        return None
    shapes = {
        value: shape
        for value, choice in inputs.items()
        if choice.axis == "new" and choice.basis != "given" and (shape := declared[value])
    }
    first = next((value for value, shape in shapes.items() if len(shape) > 1), None)
    if first is None:
        return None
    for node, axes, size in _frozen_nodes(graph):
        if size in shapes[first]:
            fed = ((queries.optional_input(node, k), axis) for k, axis in axes.items())
            guess = first, shapes[first].index(size)
            value, axis = next(((v, axis) for v, axis in fed if v and v in shapes), guess)
            return Traced(value.name or "", axis, size)
    leading = shapes[first][0]
    agree = all(shape[0] == leading for shape in shapes.values() if len(shape) > 1)
    returned = all(leading in (dims_of(value) or ()) for value in graph.outputs)
    if isinstance(leading, int) and leading > 1 and (agree or returned):
        return Traced(first.name or "", 0, leading)
    return None


def has_no_batch_axis(output: ir.Value, inputs: Mapping[ir.Value, AxisChoice]) -> bool:
    """Whether an output's axes of size 1 are known to be channels or directions."""
    if any(choice.basis == "traced" for choice in inputs.values()):
        return True
    node = output.producer()
    if node is None or integer_axes(inputs):
        return False
    return queries.operator(node) in RECURRENT and _batch_size(node) > 1


def _frozen_nodes(graph: ir.Graph) -> list[tuple[ir.Node, dict[int, int], int]]:
    """The nodes whose own batch axis has a fixed size above 1, with their axes and that size."""
    nodes = [node for node in graph if queries.operator(node) not in _NOT_ONLY_ROWS]
    return [(node, batch_axes(node), size) for node in nodes if (size := _batch_size(node)) > 1]


def _batch_size(node: ir.Node) -> int:
    """The fixed size of the node's own batch axis, or else 0."""
    if (axis := batch_axes(node).get(0)) is None:
        return 0
    dims = dims_of(node.inputs[0]) or ()
    return (dims[axis] or 0) if axis < len(dims) else 0
