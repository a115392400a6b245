"""Let each row skip the heavy branches that it does not select.

A traced model computes every branch and then picks one, by a one-hot, a `Where` or a `Gather`.
Here each such branch of one row's graph is put behind an `If`, which the engine runs only on the
rows that take it. A skipped branch counts as zeros. The original's product of zero and NaN is NaN,
so a row does not skip a branch that is multiplied away if it would feed it NaN or infinity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import ancestors
from rebatch.graph.editor import Editor
from rebatch.graph.operators import RESHAPING, is_random
from rebatch.graph.shapes import fixed_shape_of
from rebatch.transforms.matching import exclusive_producer, has_one_use, producer

Condition = Callable[[Editor], ir.Value]
Branch = tuple[ir.Node, int, Condition]  # its consumer, the input's position, and when it is used

_HEAVY = {
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU"),
    *("MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits"),
}


def route(model: ir.Model) -> bool:
    """Rewrite an annotated model, and return whether it put a branch behind an `If`."""
    graph, changed = model.graph, False
    start = Editor(graph, "routed/")
    order = {node: k for k, node in enumerate(graph)}
    for node in order:
        find_branches = _SELECTORS.get(node.op_type)
        if find_branches is None or node.domain or node.graph is not graph:
            continue
        for reader, index, condition in list(find_branches(node)):
            nodes = _exclusive_ancestors(reader, index, order)
            if _HEAVY.isdisjoint(map(queries.operator, nodes)) or any(map(is_random, nodes)):
                continue
            editor = start.before(reader)
            is_used = condition(editor)
            if node.op_type in ("Mul", "MatMul"):
                is_used = _or_not_finite(editor, is_used, nodes)
            _put_behind_if(editor, reader, index, nodes, is_used)
            changed = True
    if changed:
        graph.sort()
    return changed


# Finding the branches


def _branches_of_where(node: ir.Node) -> Iterator[Branch]:
    if _is_computed_scalar(gate := node.inputs[0]):
        yield node, 1, partial(_is_set, gate, 0)
        yield node, 2, lambda editor: editor.op("Not", _is_set(gate, 0, editor))


def _branches_of_gather(node: ir.Node) -> Iterator[Branch]:
    stacked, choice = node.inputs
    if _is_computed_scalar(choice) and (found := _stacking_concat(stacked)):
        stack, axis = found
        count, rank = len(stack.inputs), len(fixed_shape_of(stacked) or ())
        if queries.attribute(node, "axis", 0) in (axis, axis + rank):
            yield from ((stack, k, partial(_is_chosen, choice, k, count)) for k in range(count))


def _branches_of_product(node: ir.Node) -> Iterator[Branch]:
    """One branch times a number, or a stack of branches times a number for each."""
    for side in (0, 1):
        value, gate = node.inputs[side], node.inputs[1 - side]
        if node.op_type == "Mul" and _is_computed_scalar(gate):
            if not _is_quantization_scale(gate):
                yield node, side, partial(_is_set, gate, 0)
        elif queries.constant(gate) is None and (found := _stacking_concat(value)):
            stack, axis = found
            count = len(stack.inputs)
            if _lines_up(node, side, axis, count):
                yield from ((stack, k, partial(_is_set, gate, k)) for k in range(count))


_SELECTORS: dict[str, Callable[[ir.Node], Iterator[Branch]]] = {
    "Where": _branches_of_where,
    "Gather": _branches_of_gather,
    "Mul": _branches_of_product,
    "MatMul": _branches_of_product,
}


def _is_computed_scalar(value: ir.Value | None) -> bool:
    if value is None or value.const_value is not None:
        return False
    return (shape := fixed_shape_of(value)) is not None and math.prod(shape) == 1


def _is_quantization_scale(gate: ir.Value | None) -> bool:
    """Whether a factor follows from a tensor's extremes by arithmetic, and so selects nothing."""

    def terms(node: ir.Node) -> list[ir.Value]:
        is_arithmetic = queries.operator(node) in ("Add", "Mul", "Div", "Max")
        return queries.operands(node) if is_arithmetic else []

    return any(
        queries.operator(node) in ("ReduceMax", "DynamicQuantizeLinear")
        and not producer(node.inputs[0], "Cast")  # that is usually a mask
        for node in ancestors([gate.producer() if gate else None], terms)
    )


def _stacking_concat(value: ir.Value | None) -> tuple[ir.Node, int] | None:
    """The Concat that stacks branches into `value`, and the negative axis that counts them."""
    shape = fixed_shape_of(value)
    while reshaping := exclusive_producer(value, *RESHAPING):
        value = reshaping.inputs[0]
    concat, joined = exclusive_producer(value, "Concat"), fixed_shape_of(value)
    if not (concat and shape and joined) or len(set(map(fixed_shape_of, concat.inputs))) > 1:
        return None
    elements_before = math.prod(joined[: queries.attribute(concat, "axis")])
    for axis in range(-len(shape), 0):
        if shape[axis] == len(concat.inputs) and math.prod(shape[:axis]) == elements_before:
            return concat, axis
    return None


def _lines_up(product: ir.Node, side: int, axis: int, count: int) -> bool:
    """Whether the factor opposite a stack has one element for each of the branches along `axis`."""
    gate = fixed_shape_of(product.inputs[1 - side])
    if gate is None or math.prod(gate) != count:
        return False
    if product.op_type == "Mul":
        return len(gate) >= -axis and gate[axis] == count
    # A MatMul sums over these axes of the stack and of the gate.
    of_stack, of_gate = (-1, -2 if len(gate) > 1 else -1) if side == 0 else (-2, -1)
    return axis == of_stack and gate[of_gate] == count


def _exclusive_ancestors(reader: ir.Node, index: int, order: dict[ir.Node, int]) -> list[ir.Node]:
    """The nodes that are computed for this one input and nothing else, in order."""
    value = reader.inputs[index]
    if not (value and value.dtype and has_one_use(value)) or fixed_shape_of(value) is None:
        return []
    found: set[ir.Node] = set()
    waiting = [value]
    while waiting:
        node = waiting.pop().producer()
        if node is None or node in found or node not in order or node.graph is not reader.graph:
            continue
        is_needed_elsewhere = any(
            result.is_graph_output() or not found.issuperset(result.consumers())
            for result in node.outputs
            if result is not value
        )
        if not is_needed_elsewhere and not queries.subgraphs(node):
            found.add(node)
            waiting += [v for v in node.inputs if v is not None and v.const_value is None]
    return sorted(found, key=order.__getitem__)


# Writing the conditions and the If


def _element(editor: Editor, value: ir.Value | None, index: int) -> ir.Value:
    return editor.op("Gather", editor.op("Reshape", value, [-1]), index)


def _is_set(gate: ir.Value | None, index: int, editor: Editor) -> ir.Value:
    return editor.cast(_element(editor, gate, index), ir.DataType.BOOL)


def _is_chosen(choice: ir.Value | None, index: int, count: int, editor: Editor) -> ir.Value:
    return _element(editor, editor.op("Gather", np.arange(count) == index, choice), 0)


def _or_not_finite(editor: Editor, flag: ir.Value, branch: list[ir.Node]) -> ir.Value:
    """Extend a condition to the rows for which a float that `branch` reads is not finite."""
    inside = {value for node in branch for value in node.outputs}
    for value in dict.fromkeys(v for node in branch for v in node.inputs if v and v not in inside):
        if value.const_value is None and value.dtype and value.dtype.is_floating_point():
            total = editor.op("ReduceSum", editor.cast(value, ir.DataType.FLOAT), keepdims=0)
            # A finite sum minus itself is zero, and any other is NaN, which is cast to true.
            rest = editor.op("Sub", total, total)
            flag = editor.op("Or", flag, editor.cast(rest, ir.DataType.BOOL))
    return flag


def _put_behind_if(
    editor: Editor, reader: ir.Node, index: int, branch: list[ir.Node], is_used: ir.Value
) -> None:
    value = reader.inputs[index]
    assert value is not None and value.dtype is not None
    sizes, zero = fixed_shape_of(value), ir.tensor(np.zeros(1, value.dtype.numpy()))
    skipped = editor.branch(lambda inner: inner.op("ConstantOfShape", sizes, value=zero))
    editor.graph.remove(branch)
    selected = ir.Graph([], [value], nodes=branch, name=editor.new_name())
    result = editor.op("If", is_used, then_branch=selected, else_branch=skipped)
    reader.replace_input_with(index, result)
