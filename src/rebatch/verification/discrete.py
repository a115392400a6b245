"""Find the outputs that take separate values, so that an error there is a flip and has no size."""

from __future__ import annotations

import enum

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import content_operands

_ROUNDING = {"Round", "Floor", "Ceil", "Sign", "Hardmax", "Binarizer"}
# A layer with weights spreads separate values over a whole range again.
_LAYERS = (
    *("MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN", "Dequantize"),
    "Regressor",
)


class _Kind(enum.IntEnum):
    """A result is of the highest kind among its operands, unless its operator decides."""

    GIVEN = 0  # a constant, an integer input, or what is looked up with them
    DISCRETE = 1
    CONTINUOUS = 2


def discrete_outputs(model: ir.Model) -> set[str]:
    """The outputs that are no floats, or that follow from rounded and ranked values alone.

    `model` must have its types inferred. An output that a layer computes from rounded values,
    as a decoder does from tokens, is continuous.
    """
    kinds: dict[ir.Value, _Kind] = {}
    _classify(model.graph, kinds)
    outputs = model.graph.outputs
    return {v.name or "" for v in outputs if kinds.get(v) is _Kind.DISCRETE or _is_whole(v)}


def _classify(graph: ir.Graph, kinds: dict[ir.Value, _Kind]) -> None:
    kinds |= {value: _Kind.CONTINUOUS for value in graph.inputs if not _is_whole(value)}
    for node in graph:
        bodies = list(queries.subgraphs(node))
        for body in bodies:
            _classify(body, kinds)
        operands = max((kinds.get(v, _Kind.GIVEN) for v in content_operands(node)), default=0)
        for k, value in enumerate(node.outputs):
            if not operands and not bodies and not _is_layer(node):
                continue
            if _is_whole(value) or node.op_type in _ROUNDING or _passes_straight(node, kinds):
                kinds[value] = _Kind.DISCRETE
            elif bodies:
                # A loop's body has its condition as an extra first output, so count from the end.
                results = [body.outputs[k - len(node.outputs)] for body in bodies]
                kinds[value] = max(kinds.get(result, _Kind.GIVEN) for result in results)
            else:
                kinds[value] = _Kind.CONTINUOUS if _is_layer(node) else _Kind(operands)


def _is_layer(node: ir.Node) -> bool:
    return any(word in node.op_type for word in _LAYERS)


def _is_whole(value: ir.Value) -> bool:
    return value.dtype is not None and not value.dtype.is_floating_point()


def _passes_straight(node: ir.Node, kinds: dict[ir.Value, _Kind]) -> bool:
    """Whether this is `x + (round(x) - x)`, which is how a trainable quantiser rounds."""
    if node.op_type != "Add":
        return False
    for x, step in (node.inputs, node.inputs[::-1]):
        source = step.producer() if step else None
        while source and source.op_type == "Identity" and source.inputs[0]:
            source = source.inputs[0].producer()
        if source and source.op_type == "Sub" and source.inputs[1] is x and source.inputs[0]:
            return kinds.get(source.inputs[0]) is _Kind.DISCRETE
    return False
