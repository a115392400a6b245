"""Recognise the operators that exporters take apart, so that torch's fused kernels compute them.

A pattern is matched from its last node, which alone is replaced. The others are then unused, since
a match takes in only values that nothing else reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.graph.shapes import dims_of, fixed_shape_of
from rebatch.lowering import tensors
from rebatch.lowering.rules.quantization import LEVELS

Value = ir.Value | None
_OWN, _MICROSOFT = "rebatch", "com.microsoft"
# How far a constant of each type may be from the number that it stands for.
_ROUNDING = {ir.DataType.DOUBLE: 1e-15, ir.DataType.FLOAT: 2e-7, ir.DataType.FLOAT16: 1e-3}
_MOST_FACTORS = 8


def fuse(model: ir.Model) -> None:
    """`model` has its shapes inferred. Nodes that end up unused may stay, and are not lowered."""
    _fuse_in(Editor(model.graph, "fused/"), model.graph)


def _fuse_in(editor: Editor, graph: ir.Graph) -> None:
    for node in list(reversed(graph)):  # the larger of two nested patterns ends later
        if node.domain and node.op_type != "DequantizeLinear":
            continue
        if _has_lowered_body(node, editor.opset):
            for body in queries.subgraphs(node):
                _fuse_in(editor, body)
        result = node.outputs[0]
        if result.dtype not in _ROUNDING or result.const_value is not None:
            continue
        for pattern in _PATTERNS.get(node.op_type, ()):
            if (fused := pattern(editor.before(node), node)) is not None:
                editor.replace_node(node, fused)
                break


def _has_lowered_body(node: ir.Node, opset: int) -> bool:
    """onnxruntime could not run a fused node in the body of one that stays on the host."""
    is_control = node.op_type in ("If", "Loop") or (node.op_type == "Scan" and opset >= 9)
    values = filter(None, (*node.inputs, *node.outputs))
    return is_control and all(value.dtype in tensors.TYPES for value in values)


# Matching


def _inner(value: Value, *op_types: str, readers: int = 1) -> ir.Node | None:
    """The node that computes a value, if it is of such a type and has just so many readers."""
    if value is None or value.is_graph_output() or value.const_value is not None:
        return None
    node = value.producer()
    is_wanted = node is not None and not node.domain and node.op_type in op_types
    return node if is_wanted and len(value.consumers()) == readers else None


def _either_way(node: ir.Node | None) -> Iterator[tuple[Value, Value]]:
    if node is not None:
        first, second = node.inputs
        yield from ((first, second), (second, first))


def _rank(value: Value) -> int:
    return len(dims_of(value) or ())


def _number(value: Value, beside: Value) -> float | None:
    """A constant of one element, unless it gives the operand `beside` it more axes."""
    array = queries.constant(value)
    is_number = array is not None and array.size == 1 and array.ndim <= _rank(beside)
    return float(array.item()) if is_number and array is not None else None


def _is_close(number: float | None, wanted: float, x: Value) -> bool:
    tolerance = _ROUNDING.get(x.dtype, 0) if x is not None and x.dtype else 0
    return number is not None and math.isclose(number, wanted, rel_tol=tolerance)


def _product(node: ir.Node, depth: int = _MOST_FACTORS) -> tuple[float, list[Value]]:
    """A Mul, a Div or a Pow as a number and its other factors, however they are grouped."""
    first, second = node.inputs
    number = _number(second, first)
    if node.op_type == "Pow" and number in (2, 3):
        return 1, [first] * int(number or 0)
    if node.op_type == "Div" and number:
        scale, factors = _factors(first, depth - 1)
        return scale / number, factors
    if node.op_type != "Mul":
        return 1, [node.outputs[0]]
    if first is second:
        return 1, [first, first]
    for factor, other in _either_way(node):
        if (number := _number(factor, other)) is not None:
            scale, factors = _factors(other, depth - 1)
            return scale * number, factors
    (a, left), (b, right) = _factors(first, depth - 1), _factors(second, depth - 1)
    return a * b, left + right


def _factors(value: Value, depth: int = _MOST_FACTORS) -> tuple[float, list[Value]]:
    node = _inner(value, "Mul", "Div", "Pow")
    return _product(node, depth) if node and depth else (1, [value])


def _is_multiple(value: Value, number: float, factors: list[Value]) -> bool:
    """Whether a value is the product of `number` and `factors`."""
    scale, found = _factors(value)
    return found == factors and _is_close(scale, number, value)


def _plus_number(value: Value) -> tuple[Value, float | None]:
    for term, other in _either_way(_inner(value, "Add")):
        if (number := _number(other, term)) is not None:
            return term, number
    return None, None


# Patterns


def _gated(editor: Editor, node: ir.Node) -> Value:
    """SiLU and GELU multiply their input by a function of it."""
    scale, factors = _product(node)
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        if scale == 1 and (sigmoid := _inner(gate, "Sigmoid")) and sigmoid.inputs[0] is x:
            return editor.op("QuickGelu", x, alpha=1.0, domain=_MICROSOFT)
        term, one = _plus_number(gate)
        if scale != 0.5 or one != 1:
            continue
        if (erf := _inner(term, "Erf")) and _is_multiple(erf.inputs[0], math.sqrt(0.5), [x]):
            return editor.op("Gelu", x, domain=_MICROSOFT)
        if (tanh := _inner(term, "Tanh")) and _is_gelu_cubic(tanh.inputs[0], x):
            return editor.op("FastGelu", x, domain=_MICROSOFT)
    return None


def _is_gelu_cubic(value: Value, x: Value) -> bool:
    """Whether a value is sqrt(2 / pi) * (x + 0.044715 * x ** 3)."""
    scale, (total, *others) = _factors(value)
    if others or not _is_close(scale, math.sqrt(2 / math.pi), x):
        return False
    terms = _either_way(_inner(total, "Add"))
    return any(first is x and _is_multiple(cube, 0.044715, [x] * 3) for first, cube in terms)


def _linear(editor: Editor, add: ir.Node) -> Value:
    for result, bias in _either_way(add):
        if (product := _inner(result, "MatMul")) is not None:
            shape = fixed_shape_of(product.inputs[1])
            if shape and len(shape) == 2 and fixed_shape_of(bias) == shape[1:]:
                return editor.op("Linear", *product.inputs, bias, domain=_OWN)
    return None


def _mean_over_last(value: Value) -> tuple[Value, list[int]]:
    """What is averaged, and the sizes of those axes, if they are the last ones and are fixed."""
    if (mean := _inner(value, "ReduceMean")) and queries.attribute(mean, "keepdims", 1):
        dims, axes = dims_of(mean.inputs[0]), queries.integers(mean, "axes", 1)
        if dims and axes and all(shape := dims[-len(axes) :]):
            last = range(len(dims) - len(axes), len(dims))
            if sorted(axis % len(dims) for axis in axes) == list(last):
                return mean.inputs[0], [size or 0 for size in shape]
    return None, []


def _by_root(node: ir.Node) -> tuple[Value, ir.Node | None]:
    """What a node divides by a square root, and the node of that root."""
    if node.op_type == "Div":
        return node.inputs[0], _inner(node.inputs[1], "Sqrt")
    for x, factor in _either_way(node if node.op_type == "Mul" else None):
        if inverse := _inner(factor, "Reciprocal", "Div"):
            *above, below = inverse.inputs
            if not above or _number(above[0], below) == 1:
                return x, _inner(below, "Sqrt")
    return None, None


def _norm(editor: Editor, node: ir.Node | None, weight: Value = None, bias: Value = None) -> Value:
    """An RMSNorm is x / sqrt(mean(x * x) + epsilon), and a LayerNorm centres `x` first."""
    x, root = _by_root(node) if node else (None, None)
    variance, epsilon = _plus_number(root.inputs[0] if root else None)
    squares, shape = _mean_over_last(variance)
    if x is None or not shape or not _is_multiple(squares, 1, [x, x]):
        return None
    if any(value and fixed_shape_of(value) != tuple(shape) for value in (weight, bias)):
        return None
    settings: dict[str, Any] = {"shape": shape, "epsilon": epsilon, "domain": _OWN}
    if centring := _inner(x, "Sub", readers=2):
        whole, mean = centring.inputs
        if _mean_over_last(mean) == (whole, shape):
            return editor.op("LayerNorm", whole, weight, bias, **settings)
    return editor.op("RMSNorm", x, weight, **settings) if bias is None else None


def _scaled_norm(editor: Editor, mul: ir.Node | None, bias: Value = None) -> Value:
    found = (_norm(editor, _inner(x, "Div", "Mul"), w, bias) for x, w in _either_way(mul))
    return next(filter(None, found), None)


def _shifted_norm(editor: Editor, add: ir.Node) -> Value:
    found = (_scaled_norm(editor, _inner(x, "Mul"), bias) for x, bias in _either_way(add))
    return next(filter(None, found), None)


def _scaled(value: Value) -> tuple[float, Value]:
    scale, factors = _factors(value)
    return (scale, factors[0]) if len(factors) == 1 else (1, value)


def _attention(editor: Editor, product: ir.Node) -> Value:
    weights, v = product.inputs
    softmax, rank = _inner(weights, "Softmax"), _rank(v)
    if softmax is None or rank not in (3, 4):
        return None
    if queries.attribute(softmax, "axis", -1 if editor.opset >= 13 else 1) not in (-1, rank - 1):
        return None
    total = softmax.inputs[0]
    for scores, mask in ((total, None), *_either_way(_inner(total, "Add"))):
        scale, scores = _scaled(scores)
        if not (first := _inner(scores, "MatMul")) or (mask and not 0 < _rank(mask) <= rank):
            continue
        (q_scale, q), (k_scale, k) = map(_scaled, first.inputs)
        scale *= q_scale * k_scale
        if _rank(q) == _rank(k) == rank and 0 < scale < math.inf:
            return editor.op("Attention", q, k, v, mask, scale=float(scale), domain=_OWN)
    return None


def _are_equal(first: Value, second: Value) -> bool:
    a, b = queries.constant(first), queries.constant(second)
    return first is second or (a is not None and b is not None and np.array_equal(a, b))


def _round_trip(editor: Editor, dequantize: ir.Node) -> Value:
    """As one node, a quantisation and its reverse can pass on a gradient. Other nodes may read
    the levels too, since exporters give each reader a DequantizeLinear of its own."""
    levels = dequantize.inputs[0]
    if levels is None or levels.dtype not in LEVELS or (quantize := levels.producer()) is None:
        return None
    if queries.operator(quantize) != "QuantizeLinear" or not queries.operator(dequantize):
        return None
    (x, *given), (_, *back) = (
        [queries.optional_input(node, k) for k in range(3)] for node in (quantize, dequantize)
    )
    settings, reverse = (
        {name: queries.attribute(node, name, n) for name, n in (("axis", 1), ("block_size", 0))}
        for node in (quantize, dequantize)
    )
    types = {value and value.dtype for value in (x, given[0], dequantize.outputs[0])}
    if types != {ir.DataType.FLOAT} or queries.attribute(quantize, "precision", 0) > 1:
        return None
    if settings != reverse or not all(map(_are_equal, given, back)):
        return None
    return editor.op("RoundTrip", x, *given, bounds=LEVELS[levels.dtype], **settings, domain=_OWN)


_PATTERNS: dict[str, list[Callable[[Editor, ir.Node], Value]]] = {
    "Add": [_linear, _shifted_norm],
    "Mul": [_gated, _scaled_norm, _norm],
    "Div": [_gated, _norm],
    "MatMul": [_attention],
    "DequantizeLinear": [_round_trip],
}
