"""How a batched model declares its inputs and outputs."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.shapes import Shape, shape_of
from rebatch.graph.symbols import GENERATED_PREFIX
from rebatch.settings import Axis
from rebatch.signature.axes import BATCH


def output_sizes(value: ir.Value, declared: Shape | None) -> Shape | None:
    """An output's shape for one row: the inferred sizes, completed by the declared ones."""
    inferred = shape_of(value)
    if inferred is None:
        return declared or None
    if declared is None or len(declared) != len(inferred):
        declared = [None] * len(inferred)
    own = [None if str(size).startswith(GENERATED_PREFIX) else size for size in inferred]
    sizes = zip(own, declared, strict=True)
    return [size if isinstance(size, int) else promise or size for size, promise in sizes]


def declare(value: ir.Value, original: ir.Value, shape: Shape | None, axis: Axis) -> ir.Value:
    value.name, value.type, value.doc_string = original.name, original.type, original.doc_string
    value.metadata_props.update(original.metadata_props)
    value.shape = None
    if shape is not None and queries.is_tensor(original):
        # onnxruntime takes sizes of the same name to be equal, so only the batch may have this one.
        own: Shape = [f"{BATCH}_in_row" if size == BATCH else size for size in shape]
        if isinstance(axis, int):
            own[axis] = BATCH
        value.shape = ir.Shape([BATCH, *own] if axis == "new" else own)
    return value
