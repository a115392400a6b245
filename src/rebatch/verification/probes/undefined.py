"""Find the outputs whose value for an extreme row depends on the kernel that the runtime picks.

ONNX does not say what the maximum of a NaN and a number is, and onnxruntime's answer changes with
the shape of the tensor. Two correct models may then differ. The evidence comes from the original.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rebatch.errors import RebatchError
from rebatch.graph import instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair
from rebatch.verification.effort import BATCH_BYTES
from rebatch.verification.probes.locate import fitting_names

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
_SUSPECT = _PICKING | _ORDERING | _ADDRESSING | _ACCUMULATING
_HALF = np.finfo(np.float16)


class UndefinedProbe:
    """Returns the operands of the original's suspect operators, as far as they fit in memory."""

    def __init__(self, pair: ModelPair) -> None:
        self._graph = graph = pair.model.graph
        self._suspects = [node for node in graph if any(map(_is_suspect, queries.nested([node])))]
        self._session, self._batched = None, pair.batched
        if not self._suspects:
            return
        model = instrument.open_model(pair.original)
        available = instrument.computed_values(model)
        used = (v for node in self._suspects for v in (*queries.operands(node), *node.outputs))
        values = (value for value in dict.fromkeys(used) if value.name in available)
        instrument.expose(model, [available[n] for n in fitting_names(values, 2 * BATCH_BYTES)])
        with contextlib.suppress(RebatchError):
            self._session = instrument.start_session(model, pair.settings)

    def outputs(self, row: Row, is_lowered: bool) -> dict[str, str]:
        """Map the outputs that depend on a kernel for this row to the operator that is the cause.

        If the file `is_lowered`, its layers have no result for values that their types cannot hold.
        """
        try:
            values = row | self._session.run(row) if self._session else {}
        except RebatchError:
            return {}
        causes = [
            node
            for node in self._suspects
            if _is_undefined(node, values) or (is_lowered and self._is_out_of_range(node, values))
        ]
        reached = dependents(self._graph, is_source=set(causes).__contains__)
        return {value.name or "": causes[0].op_type for value in reached if value.is_graph_output()}

    def _is_out_of_range(self, node: ir.Node, values: Row) -> bool:
        arrays = _floats([*queries.operands(node), *node.outputs], values)
        if not any(inner.op_type in _ACCUMULATING for inner in queries.nested([node])):
            return False
        sizes = (float(np.abs(array).max(initial=0)) for array in arrays if self._has_halves)
        return not _are_finite(arrays) or any(s > _HALF.max or 0 < s < _HALF.tiny for s in sizes)

    @functools.cached_property
    def _has_halves(self) -> bool:
        nodes = queries.nested(instrument.open_model(self._batched).graph)
        return any(queries.attribute(node, "to") == ir.DataType.FLOAT16 for node in nodes)


def _floats(group: Sequence[ir.Value], values: Row) -> list[Array]:
    found = (values[value.name] for value in group if value.name in values)
    return [array for array in found if is_float(array.dtype)]


def _is_suspect(node: ir.Node) -> bool:
    if node.op_type == "Cast" and ir.DataType(queries.attribute(node, "to")).is_integer():
        return True
    is_half = any(value.dtype == ir.DataType.FLOAT16 for value in node.outputs)
    return is_half or node.op_type in _SUSPECT


def _is_undefined(node: ir.Node, values: Row) -> bool:
    operands, results = _floats(queries.operands(node), values), _floats(node.outputs, values)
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
