"""Add the casts that make a float16 model compute in float32.

The CPU provider does so by itself, but in a loop's body only after its fusions, and it then casts
the weights and the whole batch again in every iteration.
"""

from __future__ import annotations

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.editor import Editor

_HALF, _FULL = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype"}


def widen(model: ir.Model) -> bool:
    """Rewrite an annotated model, keeping its input and output types. Returns whether it did."""
    graph = model.graph
    readers = [node for node in graph if any(map(_is_half, node.inputs))]
    if not readers or any(map(queries.subgraphs, graph)):
        return False
    if not all(map(_works_in_float32, readers)):
        return False
    # These take their type from their operands, and so become float32 with them.
    retyped = {v for n in readers if n.op_type != "Cast" for v in n.outputs if _is_half(v)}
    read = dict.fromkeys(v for node in readers for v in node.inputs if v and _is_half(v))
    editor = Editor(graph, "widened/")
    for value in (value for value in read if value not in retyped):
        here = editor.after(value)
        here.replace_uses(value, here.cast(value, _FULL))
    for value in [value for value in dict.fromkeys(graph.outputs) if value in retyped]:
        editor.replace_output(value, editor.cast(value, _HALF))
    for value in retyped:
        value.type = ir.TensorType(_FULL)
    return True


def _is_half(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == _HALF


def _works_in_float32(node: ir.Node) -> bool:
    """Whether the node computes the same from float32 operands."""
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name != ""]
    known = all(isinstance(value.type, ir.TensorType) for value in values)
    return known and (node.op_type == "Cast" or _TYPE_ATTRIBUTES.isdisjoint(node.attributes))
