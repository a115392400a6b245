"""Rewrite layers to compute in float16 or bfloat16, which a GPU's tensor cores multiply faster."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from rebatch.graph.editor import Editor
from rebatch.graph.operators import RESHAPING
from rebatch.runtime.arrays import Array
from rebatch.transforms.precision.products import stored

_FLOAT = ir.DataType.FLOAT
# These may run in 16 bits between two lowered layers: CUDA has their kernels, and they add no more
# than a rounding. Sums over many values, divisions and exponentials stay in float32.
_BETWEEN_BFLOAT16 = {
    *RESHAPING,
    *("Transpose", "Concat", "Add", "Sub", "Mul", "Relu", "Sigmoid", "Tanh"),
}
_BETWEEN = {
    ir.DataType.BFLOAT16: _BETWEEN_BFLOAT16,
    ir.DataType.FLOAT16: {*_BETWEEN_BFLOAT16, "Elu", "LeakyRelu", "Erf", "Gelu", "MaxPool"},
}


def narrow(editor: Editor, graph: ir.Graph, layers: Mapping[ir.Node, ir.DataType]) -> None:
    """Give the graph's layers, and the nodes between them, these types. All else stays float32."""
    types = _with_nodes_between(graph, layers)
    narrowed: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def operand(here: Editor, value: ir.Value | None, dtype: ir.DataType) -> ir.Value | None:
        if value is None or not _is_float(value):
            return value
        if (value, dtype) not in narrowed:
            array = stored(value)
            narrowed[value, dtype] = (
                here.constant(np.ascontiguousarray(array).reshape(array.shape), dtype)
                if array is not None
                else here.cast(value, dtype)
            )
        return narrowed[value, dtype]

    for node in [node for node in graph if node in types]:
        here, dtype = editor.before(node), types[node]
        inputs = [operand(here, value, dtype) for value in node.inputs]
        result = here.like(node, *inputs)
        # The cast back is dropped later, if only narrowed nodes read the result.
        wide = here.cast(result, _FLOAT)
        here.replace_node(node, wide)
        narrowed[wide, dtype] = result


def _with_nodes_between(
    graph: ir.Graph, layers: Mapping[ir.Node, ir.DataType]
) -> dict[ir.Node, ir.DataType]:
    """Add the nodes that read only narrowed results and lead to a narrowed layer."""
    reached: dict[ir.Node | None, ir.DataType] = {}
    for node in graph:
        if node in layers:
            reached[node] = layers[node]
        elif len(node.outputs) == 1 and node.outputs[0].dtype == _FLOAT:
            computed = [v for v in node.inputs if v and _is_float(v) and not _fits(stored(v))]
            sources = {reached.get(value.producer()) for value in computed}
            dtype = sources.pop() if len(sources) == 1 else None
            if dtype is not None and not node.domain and node.op_type in _BETWEEN[dtype]:
                reached[node] = dtype
    kept: dict[ir.Node, ir.DataType] = {}
    for node in reversed(graph):
        if node in reached:
            users = node.outputs[0].consumers()
            if node in layers or any(kept.get(user) == reached[node] for user in users):
                kept[node] = reached[node]
    return kept


def _is_float(value: ir.Value) -> bool:
    """Whether an operand of a float32 node is float32 too, and not a shape or a list of axes."""
    return value.dtype in (_FLOAT, None)


def _fits(array: Array | None) -> bool:
    return array is not None and bool(np.abs(array).max(initial=0) <= np.finfo(np.float16).max)
