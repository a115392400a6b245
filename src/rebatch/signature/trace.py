"""Follow candidate batch axes through a graph, and collect evidence for and against each.

Each candidate is one bit, and each axis of each value holds the candidates that arrive on it. The
result only steers the choice of axes: the batched model is right whichever is chosen.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.einsum import subscripts
from rebatch.graph.queries import attribute
from rebatch.graph.shapes import Dims, dims_of, rank_of

Link = tuple[int, int, int, int]  # an input and its axis, then the output and axis it becomes

RECURRENT = {"RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"}
_BATCH_FIRST = {
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "FusedConv", "GridSample", "LRN"),
    *("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "STFT"),
    *("BatchNormalization", "InstanceNormalization", "GroupNormalization", "RotaryEmbedding"),
    *("DepthToSpace", "SpaceToDepth", "EmbedLayerNormalization"),
}
_ATTENTION = {"Attention", "MultiHeadAttention", "GroupQueryAttention"}
_MATMULS = {"MatMul", "MatMulInteger", "FusedMatMul", "MatMulNBits", "DynamicQuantizeMatMul"}
_FIRST_INPUT_ONLY = {"Slice", "Pad", "Tile", "TopK", "Split", "Resize", "Expand", "CumSum"}


class Trace:
    """The evidence on the candidates. Each integer is a bit mask, with one bit for a candidate."""

    def __init__(self, graph: ir.Graph, candidates: Iterable[tuple[ir.Value, int]]) -> None:
        self.arrivals: dict[ir.Value | None, dict[int, int]] = {}  # by value and axis
        self.required = 0  # a consumer has its batch on this axis
        self.contradicted = 0  # a consumer has its batch elsewhere, or joins tensors along it
        self.broadcast = 0  # broadcast against a longer axis of another input
        self.grown_to: set[int] = set()  # the sizes above 1 that candidates are stretched to
        self.aligned: set[int] = set()  # groups that arrive on the same axis of one value
        for bit, (value, axis) in enumerate(candidates):
            self.arrivals.setdefault(value, {})[axis] = 1 << bit
        self._visit(graph)
        self.returned = self.arriving_at(graph.outputs)

    def arriving_at(self, values: Iterable[ir.Value | None]) -> int:
        """The candidates that arrive on any axis of these values."""
        found = 0
        for value in values:
            for bits in self.arrivals.get(value, {}).values():
                found |= bits
        return found

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            if bodies := queries.possible_subgraphs(node):
                for body in bodies:
                    self._visit_body(node, body)
            elif any(value in self.arrivals for value in node.inputs):
                self._collect_evidence(node)
                for source, axis, target, place in _links(node):
                    if target < len(node.outputs):
                        bits = self._bits(node.inputs[source], axis)
                        self._send(bits, node.outputs[target], place)

    def _visit_body(self, node: ir.Node, body: ir.Graph) -> None:
        scanned = attribute(node, "num_scan_inputs", 0)
        carried = len(body.inputs) - scanned
        for k, (outer, inner) in enumerate(zip(node.inputs, body.inputs, strict=False)):
            self._forward(outer, inner, -1 if k >= carried else 0)
        self._visit(body)
        results = list(body.outputs)
        if queries.operator(node) == "Loop":  # its counter and condition are not returned
            results, carried = results[1:], carried - 2
        kept = len(results) if queries.operator(node) == "If" else carried
        for k, (inner, outer) in enumerate(zip(results, node.outputs, strict=False)):
            self._forward(inner, outer, 1 if k >= kept else 0)

    def _forward(self, source: ir.Value | None, target: ir.Value, shift: int) -> None:
        for axis, bits in list(self.arrivals.get(source, {}).items()):
            self._send(bits, target, axis + shift)

    def _bits(self, value: ir.Value | None, axis: int) -> int:
        return self.arrivals.get(value, {}).get(axis, 0)

    def _send(self, bits: int, value: ir.Value, axis: int) -> None:
        shape = dims_of(value)
        if not bits or axis < 0:
            return
        axes = self.arrivals.setdefault(value, {})
        if shape is not None and (axis >= len(shape) or shape[axis] not in (1, None)):
            self.grown_to.update(filter(None, shape[axis : axis + 1]))
            return
        if axes.get(axis, bits) != bits:
            self.aligned.add(axes[axis] | bits)
        axes[axis] = axes.get(axis, 0) | bits

    def _collect_evidence(self, node: ir.Node) -> None:
        for index, wanted in batch_axes(node).items():
            axes = self.arrivals.get(queries.optional_input(node, index), {})
            self.required |= axes.get(wanted, 0)
            for bits in axes.values():
                self.contradicted |= bits & ~axes.get(wanted, 0)
        result = dims_of(node.outputs[0]) or ()
        operands = [value for value in node.inputs if value in self.arrivals]
        if queries.operator(node) == "Concat" and result and len(node.inputs) > 1:
            for value in operands:
                self.contradicted |= self._bits(value, attribute(node, "axis") % len(result))
        if queries.operator(node) in ("Add", "Sub", "Mul", "Div") and len(operands) == 2:
            for value in operands:
                offset = len(result) - rank_of(value)
                for axis, size in enumerate(result[max(offset, 0) :]):
                    if size not in (1, None):
                        self.broadcast |= self._bits(value, axis)


def batch_axes(node: ir.Node) -> dict[int, int]:
    """The inputs for which the operator's definition names a batch axis."""
    if queries.operator(node) in RECURRENT:
        return dict.fromkeys((0, 5, 6), 0 if attribute(node, "layout") else 1)
    if queries.operator(node) == "Gemm":
        return {0: attribute(node, "transA", 0)}
    if queries.operator(node) == "NonMaxSuppression":
        return {0: 0, 1: 0}
    return {0: 0} if queries.operator(node) in _BATCH_FIRST | _ATTENTION else {}


def _links(node: ir.Node) -> Iterable[Link]:
    op = queries.operator(node)
    source, result = dims_of(node.inputs[0]), dims_of(node.outputs[0])
    if op in RECURRENT:
        axis = batch_axes(node)[0]
        given = [k for k in batch_axes(node) if k < len(node.inputs)]
        return [(k, axis, out, 2 * axis if out == 0 else axis) for k in given for out in range(3)]
    if op in _ATTENTION:
        return [(k, 0, out, 0) for k in range(len(node.inputs)) for out in range(len(node.outputs))]
    if op in _BATCH_FIRST or op == "Gemm" or node.domain == "ai.onnx.ml":
        return [(0, attribute(node, "transA", 0), out, 0) for out in range(len(node.outputs))]
    if op in ("Shape", "Size") or result is None:
        return []
    if source is None:
        return _broadcast_links(node, range(len(node.inputs)))
    if op == "Transpose":
        order = attribute(node, "perm") or range(len(source))[::-1]
        return [(0, axis, 0, place) for place, axis in enumerate(order)]
    if op == "Unsqueeze":
        added = {axis % len(result) for axis in queries.integers(node, "axes", 1) or ()}
        return _in_order(0, range(len(source)), [k for k in range(len(result)) if k not in added])
    if op in ("Reshape", "Flatten"):
        return _reshape_links(source, result)
    if op == "Gather":
        return _gather_links(node, len(source), len(result))
    if op == "Einsum":
        return _einsum_links(node)
    if len(result) < len(source) and op.startswith(("Squeeze", "Reduce", "ArgM")):
        gone = queries.integers(node, "axes", 1) or [attribute(node, "axis", 0)]
        kept = [k for k in range(len(source)) if k not in {axis % len(source) for axis in gone}]
        return _in_order(0, kept, range(len(result))) if len(kept) == len(result) else []
    if op in _MATMULS:
        rows = [(0, k, 0, k + len(result) - len(source)) for k in range(len(source) - 1)]
        right = [link for link in _broadcast_links(node, [1]) if link[3] != len(result) - 2]
        return [*rows, *right]
    if op == "OneHot":
        return _in_order(0, range(len(source)), range(len(result)))
    if op == "GatherND":
        return _in_order(1, range(rank_of(node.inputs[1]) - 1), range(len(result)))
    if op == "ScatterND":
        return _broadcast_links(node, (0, 2))
    return _broadcast_links(node, range(1 if op in _FIRST_INPUT_ONLY else len(node.inputs)))


def _in_order(index: int, axes: Iterable[int], places: Iterable[int]) -> list[Link]:
    return [(index, axis, 0, place) for axis, place in zip(axes, places, strict=False)]


def _broadcast_links(node: ir.Node, indices: Iterable[int]) -> Iterator[Link]:
    for index in indices:
        rank = rank_of(node.inputs[index])
        for out, value in enumerate(node.outputs):
            offset = rank_of(value) - rank
            yield from ((index, axis, out, axis + offset) for axis in range(rank))


def _gather_links(node: ir.Node, rank: int, result_rank: int) -> list[Link]:
    axis, added = attribute(node, "axis", 0) % max(rank, 1), result_rank - rank + 1
    data = [(0, k, 0, k if k < axis else k + added - 1) for k in range(rank) if k != axis]
    return [*data, *((1, k, 0, axis + k) for k in range(added))]


def _einsum_links(node: ir.Node) -> Iterator[Link]:
    terms, output = subscripts(node)
    right = output.replace("...", ".")
    for index, term in enumerate(term.replace("...", ".") for term in terms):
        yield from ((index, k, 0, right.index(c)) for k, c in enumerate(term) if c in right)


def _reshape_links(source: Dims, result: Dims) -> Iterator[Link]:
    """Unit axes that have as many elements before them are the same axis."""

    def groups(shape: Dims) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for axis, size in enumerate(shape):
            if size in (1, None):
                found.setdefault(math.prod(s or 1 for s in shape[:axis]), []).append(axis)
        return found

    after = groups(result)
    for elements_before, axes in groups(source).items():
        places = after.get(elements_before, [])
        if len(places) == len(axes):
            yield from _in_order(0, axes, places)
        else:
            yield from ((0, axis, 0, place) for axis in axes for place in places)
