"""Let each row skip the heavy branches that it does not select.

A traced model computes every branch and then picks one, by a one-hot, a `Where` or a `Gather`.
Here each such branch of one row's graph is put behind an `If`, which the engine runs only on the
rows that take it. A skipped branch counts as zeros. The original's product of zero and NaN is NaN,
so a row does not skip a branch that is multiplied away if it would feed it NaN or infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.graph.operators import RESHAPING, is_random
from rebatch.graph.shapes import fixed_shape_of

Condition = Callable[[Editor], ir.Value]
Branch = tuple[ir.Node, int, Condition]  # its consumer, the input's position, and when it is used

_HEAVY = {
    "MatMul",
    "Gemm",
    "Conv",
    "ConvTranspose",
    "Einsum",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "LSTM",
    "GRU",
}


def route(model: ir.Model) -> int:
    """Rewrite an annotated model. Returns the number of branches that it put behind an `If`."""
    graph, routed = model.graph, 0
    editor = Editor(graph, "routed/")
    order = {node: k for k, node in enumerate(graph)}
    for node in list(graph):
        for reader, index, condition in list(_branches(node)) if node.graph is graph else ():
            ancestors = _exclusive_ancestors(reader, index, order)
            if any(queries.operator(n) in _HEAVY for n in ancestors) and not any(
                map(is_random, ancestors)
            ):
                if node.op_type in ("Mul", "MatMul"):
                    condition = _or_not_finite(condition, ancestors)
                _put_behind_if(editor.before(reader), reader, index, ancestors, condition)
                routed += 1
    if routed:
        graph.sort()
    return routed


def _is_computed_scalar(value: ir.Value | None) -> bool:
    shape = fixed_shape_of(value)
    return (
        value is not None
        and value.const_value is None
        and shape is not None
        and math.prod(shape) == 1
    )


def _is_quantization_scale(gate: ir.Value | None) -> bool:
    """Whether a factor follows from a tensor's extremes by arithmetic, and so selects nothing."""
    waiting, seen = [gate], set()
    while waiting:
        if (value := waiting.pop()) is None or (node := value.producer()) is None or node in seen:
            continue
        seen.add(node)
        operator = queries.operator(node)
        if operator in ("Add", "Mul", "Div", "Max"):
            waiting += node.inputs
        elif operator in ("ReduceMax", "DynamicQuantizeLinear"):
            source = node.inputs[0] and node.inputs[0].producer()
            if not source or queries.operator(source) != "Cast":  # that is usually a mask
                return True
    return False


def _element(editor: Editor, value: ir.Value | None, index: int) -> ir.Value:
    return editor.op("Gather", editor.op("Reshape", value, [-1]), index)


def _is_set(gate: ir.Value | None, index: int = 0, negate: bool = False) -> Condition:
    def condition(editor: Editor) -> ir.Value:
        flag = editor.cast(_element(editor, gate, index), ir.DataType.BOOL)
        return editor.op("Not", flag) if negate else flag

    return condition


def _is_chosen(choice: ir.Value | None, index: int, count: int) -> Condition:
    def condition(editor: Editor) -> ir.Value:
        picked = editor.op("Gather", np.arange(count) == index, choice)
        return _element(editor, picked, 0)

    return condition


def _or_not_finite(selected: Condition, branch: list[ir.Node]) -> Condition:
    """Extend a condition to the rows for which a float that `branch` reads is not finite."""
    inside = {value for node in branch for value in node.outputs}
    read = dict.fromkeys(v for node in branch for v in node.inputs if v and v not in inside)
    floats = [v for v in read if v.const_value is None and v.dtype and v.dtype.is_floating_point()]

    def condition(editor: Editor) -> ir.Value:
        flag = selected(editor)
        for value in floats:
            wide = editor.cast(value, ir.DataType.FLOAT)
            total = editor.op("ReduceSum", wide, keepdims=0)
            # A finite sum minus itself is zero, and any other is NaN, which is cast to true.
            rest = editor.op("Sub", total, total)
            flag = editor.op("Or", flag, editor.cast(rest, ir.DataType.BOOL))
        return flag

    return condition


def _stacking_concat(value: ir.Value | None) -> tuple[ir.Node, int] | None:
    """The Concat that stacks branches into `value`, and the axis of `value` that counts them."""
    shape, node = fixed_shape_of(value), value and value.producer()
    while node and _has_one_use(node.outputs[0]) and queries.operator(node) in RESHAPING:
        node = node.inputs[0] and node.inputs[0].producer()
    if (
        not node
        or not shape
        or queries.operator(node) != "Concat"
        or not _has_one_use(node.outputs[0])
    ):
        return None
    joined, axis = fixed_shape_of(node.outputs[0]), queries.attribute(node, "axis")
    if not joined or len({fixed_shape_of(part) for part in node.inputs}) > 1:
        return None
    elements_before, count = math.prod(joined[:axis]), len(node.inputs)
    places = (
        k
        for k, size in enumerate(shape)
        if size == count and math.prod(shape[:k]) == elements_before
    )
    return next(((node, k) for k in places), None)


def _has_one_use(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _branches(node: ir.Node) -> Iterator[Branch]:
    if node.domain or node.op_type not in ("Mul", "MatMul", "Where", "Gather"):
        return
    if node.op_type == "Where":
        if _is_computed_scalar(node.inputs[0]):
            yield from ((node, k, _is_set(node.inputs[0], negate=k == 2)) for k in (1, 2))
        return
    for side in (0, 1):
        value, gate = node.inputs[side], node.inputs[1 - side]
        if node.op_type == "Mul" and _is_computed_scalar(gate):
            if not _is_quantization_scale(gate):
                yield node, side, _is_set(gate)
        elif (
            (found := _stacking_concat(value))
            and (sizes := fixed_shape_of(gate)) is not None
            and queries.constant(gate) is None
        ):
            stack, axis = found
            count, back = len(stack.inputs), axis - len(fixed_shape_of(value) or ())
            if node.op_type == "Gather":
                if (
                    side == 0
                    and _is_computed_scalar(gate)
                    and queries.attribute(node, "axis", 0) in (axis, back)
                ):
                    yield from ((stack, k, _is_chosen(gate, k, count)) for k in range(count))
            elif math.prod(sizes) == count and _gate_matches_axis(node, side, sizes, back, count):
                yield from ((stack, k, _is_set(gate, k)) for k in range(count))


def _gate_matches_axis(
    node: ir.Node, side: int, gate: tuple[int, ...], back: int, count: int
) -> bool:
    """Whether the gate's elements line up with the stack's axis `back`, counted from the end."""
    if node.op_type == "Mul":
        return len(gate) >= -back and gate[back] == count
    summed = (-1, -2 if len(gate) > 1 else -1) if side == 0 else (-2, -1)
    return back == summed[0] and gate[summed[1]] == count


def _exclusive_ancestors(reader: ir.Node, index: int, order: dict[ir.Node, int]) -> list[ir.Node]:
    """The nodes that are computed for this one input and nothing else, in order."""
    value = reader.inputs[index]
    if (
        value is None
        or fixed_shape_of(value) is None
        or value.dtype is None
        or not _has_one_use(value)
    ):
        return []
    ancestors: set[ir.Node] = set()
    waiting = [value]
    while waiting:
        node = waiting.pop().producer()
        if (
            node is None
            or node in ancestors
            or node not in order
            or node.graph is not reader.graph
            or queries.subgraphs(node)
        ):
            continue
        others = [v for v in node.outputs if v is not value]
        if all(
            not v.is_graph_output() and all(use.node in ancestors for use in v.uses())
            for v in others
        ):
            ancestors.add(node)
            waiting += [v for v in node.inputs if v is not None and v.const_value is None]
    return sorted(ancestors, key=order.__getitem__)


def _put_behind_if(
    editor: Editor, reader: ir.Node, index: int, ancestors: list[ir.Node], condition: Condition
) -> None:
    value, is_used = reader.inputs[index], condition(editor)
    assert value is not None and value.dtype is not None
    sizes, zero = fixed_shape_of(value), ir.tensor(np.zeros(1, value.dtype.numpy()))
    skipped = editor.branch(lambda inner: inner.op("ConstantOfShape", sizes, value=zero))
    editor.graph.remove(ancestors)
    selected = ir.Graph([], [value], nodes=ancestors, name=editor.new_name())
    result = editor.op("If", is_used, then_branch=selected, else_branch=skipped)
    reader.replace_input_with(index, result)
