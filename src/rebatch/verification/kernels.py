"""Find the outputs whose value for an extreme row depends on the kernel that the runtime picks.

ONNX does not say what the maximum of a NaN and a number is, and onnxruntime's answer changes with
the shape of the tensor. Two correct models may then differ. The evidence comes from the original.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rebatch.errors import RebatchError
from rebatch.graph import instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.shapes import fixed_shape_of
from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair

# These pick one of several values, and a NaN among them wins or loses by its position.
_PICKING = {"ReduceMax", "ReduceMin", "ReduceLogSumExp", "DynamicQuantizeLinear"}
# These have no defined result even if all of the values are NaN.
_ORDERING = {
    *("MaxPool", "GlobalMaxPool", "MaxRoiPool", "ArgMax", "ArgMin", "TopK", "Hardmax", "Unique"),
    *("NonMaxSuppression", "QuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}
# These turn a float into a position, which is not defined for infinity either.
_ADDRESSING = {"GridSample", "RoiAlign", "DeformConv"}
# Where these overflow depends on the order of their terms, and on the type that holds the sum.
_ACCUMULATING = {
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Sum", "Mean", "CumSum", "Det"),
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceSumSquare", "ReduceL1", "ReduceL2"),
    *("AveragePool", "GlobalAveragePool", "LayerNormalization", "InstanceNormalization"),
}
_MAX_BYTES = 1 << 30


def undefined_outputs(pair: ModelPair, rows: Sequence[Row]) -> list[dict[str, str]]:
    """For each row, map the outputs that depend on a kernel to the operator that is the cause."""
    found: list[dict[str, str]] = [{} for _ in rows]
    graph = pair.model.graph
    suspects = [node for node in graph if any(map(_is_suspect, queries.nested([node])))]
    if not suspects or not rows:
        return found
    model = instrument.open_model(pair.original)
    available, bytes_left = instrument.computed_values(model), _MAX_BYTES
    for value in dict.fromkeys(v for n in suspects for v in (*queries.operands(n), *n.outputs)):
        bytes_left -= 4 * math.prod(fixed_shape_of(value) or ()) * (value.name in available)
        if value.name in available and bytes_left > 0:
            instrument.expose(model, [available[value.name]])
    with contextlib.suppress(RebatchError):
        session = instrument.start_session(model, pair.settings)
        for row, outputs in zip(rows, found, strict=True):
            values = row | session.run(row)
            causes = [node for node in suspects if _is_undefined(node, values)]
            reached = dependents(graph, is_source=set(causes).__contains__)
            outputs |= {v.name or "": causes[0].op_type for v in reached if v.is_graph_output()}
    return found


def _is_suspect(node: ir.Node) -> bool:
    if node.op_type == "Cast" and ir.DataType(queries.attribute(node, "to")).is_integer():
        return True
    is_half = any(value.dtype == ir.DataType.FLOAT16 for value in node.outputs)
    return is_half or any(
        node.op_type in group for group in (_PICKING, _ORDERING, _ADDRESSING, _ACCUMULATING)
    )


def _is_undefined(node: ir.Node, values: Row) -> bool:
    operands, results = (
        [values[v.name] for v in group if v.name in values and is_float(values[v.name].dtype)]
        for group in (queries.operands(node), node.outputs)
    )
    op = node.op_type
    if queries.subgraphs(node):
        # The values inside cannot be seen, so any that is not finite may reach such an operator.
        inner = (n for n in queries.nested([node]) if n.op_type not in _ACCUMULATING)
        return not _are_finite(operands) and any(map(_is_suspect, inner))
    if op == "Cast" and (target := ir.DataType(queries.attribute(node, "to"))).is_integer():
        wide = [array.astype(np.float64) for array in operands]
        return not all(((a > target.min - 1) & (a < target.max + 1)).all() for a in wide)
    if op in _PICKING:
        return any(np.isnan(a).any() and not np.isnan(a).all() for a in operands)
    if op in _ORDERING:
        return any(np.isnan(array).any() for array in operands)
    if op in _ADDRESSING:
        return not _are_finite(operands)
    # The CPU computes float16 in float32, and rounds only where it cannot leave a Cast out.
    return _are_finite(operands) and not _are_finite(results)


def _are_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
