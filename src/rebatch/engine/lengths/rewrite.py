"""Follow each Slice with a length for each row to the nodes whose results have one shape again."""

from __future__ import annotations

from collections.abc import Callable, Container

import onnx_ir as ir
from onnx_ir.passes import common as passes

from rebatch.engine.decline import Decline
from rebatch.engine.lengths import pairing, reducing, shaping
from rebatch.engine.lengths.writer import Full, Writer
from rebatch.engine.suspects import Suspects
from rebatch.graph import queries
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.operators import SHAPE_READING
from rebatch.graph.ragged import Raggedness

# A rule takes the writer, the node and its operands, and returns the node's results.
Rule = Callable[..., list[Full]]
RULES: dict[str, Rule] = {
    **dict.fromkeys(["Identity", "Clip", "PRelu"], pairing.elementwise),
    "MatMul": pairing.matmul,
    "Gemm": pairing.gemm,
    "Einsum": pairing.einsum,
    "Concat": pairing.concat,
    "ScatterND": pairing.scatter_nd,
    **dict.fromkeys(reducing.NEUTRAL, reducing.reduce),
    **dict.fromkeys(["ArgMax", "ArgMin"], reducing.arg_reduce),
    **dict.fromkeys(["Softmax", "LogSoftmax"], reducing.softmax),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], reducing.normalization),
    "Slice": shaping.slice_,
    "Gather": shaping.gather,
    "Split": shaping.split,
    "Transpose": shaping.transpose,
    "Unsqueeze": shaping.unsqueeze,
    "Squeeze": shaping.squeeze,
    "CastLike": shaping.cast_like,
    **dict.fromkeys(["Shape", "Size"], shaping.shape),
    "Reshape": shaping.reshape,
    "Expand": shaping.expand,
    "ConstantOfShape": shaping.constant_of_shape,
    "Range": shaping.range_,
}
_GIVEN_A_SIZE = ("Expand", "ConstantOfShape", "Range")


class FullExtents:
    """New nodes are written beside the original's, and take over where a result has no length.

    If a node has no rule, or its rule declines, all that follows from the same Slice stays as it
    was. The graph has to be analysed again afterwards, whether it was changed or not.
    """

    def __init__(
        self,
        analysis: ShapeAnalysis,
        raggedness: Raggedness,
        is_elementwise: Callable[[ir.Node], bool],
        suspects: Suspects,
    ) -> None:
        """`raggedness` must not have visited the graph yet."""
        self._analysis, self._raggedness = analysis, raggedness
        self._is_elementwise, self._suspects = is_elementwise, suspects
        self._full: dict[ir.Value, Full] = {}
        self._slices: dict[ir.Value, set[ir.Node]] = {}  # those that a value follows from
        self._declined: set[ir.Node] = set()
        self._ends: dict[ir.Value, ir.Value] = {}  # results without a length, and their equals

    def __call__(self, model: ir.Model) -> bool:
        graph = model.graph
        w = Writer(graph, self._analysis, self._raggedness)
        for node in list(graph):
            # An earlier end may have given this node's operands better shapes.
            self._analysis.annotate([node])
            self._raggedness.visit([node])
            self._visit(w, node)
        for value in self._full.keys() & graph.outputs:
            self._declined |= self._slices[value]
        changed = False
        for old, new in self._ends.items():
            if self._slices[old] and self._declined.isdisjoint(self._slices[old]):
                w.editor.at_end(graph).replace(old, new)
                changed = True
            else:
                w.editor.at_end(graph).replace_uses(new, old)
        passes.RemoveUnusedNodesPass()(model)
        return changed

    def _visit(self, w: Writer, node: ir.Node) -> None:
        name, read = queries.operator(node), queries.operands(node)
        slices = {s for value in read if value in self._full for s in self._slices[value]}
        if name == "Slice" and self._raggedness.causes.get(node.outputs[0]) is node:
            slices.add(node)
        if name in _GIVEN_A_SIZE:
            sizes = {size for value in read for size in self._analysis.content(value) or ()}
            slices.update(*(self._slices[v] for v, x in self._full.items() if _has(x, sizes)))
        if not slices:
            return
        w.editor = w.editor.before(node)
        try:
            results = self._apply(w, node)
            shapes = [result.shape for result in results]
        except Decline:
            self._declined |= slices
            return
        for old, result, shape in zip(node.outputs, results, shapes, strict=True):
            self._slices[old] = slices
            if result.lengths:
                self._full[old] = result
                self._analysis.set_sizes(old, shape)
                continue
            self._ends[old] = w.op("Identity", result.value)
            if name not in SHAPE_READING:  # the old shape tells later rules where the lengths go
                w.editor.replace_uses(old, self._ends[old])

    def _apply(self, w: Writer, node: ir.Node) -> list[Full]:
        rule = None if node.domain else RULES.get(node.op_type)
        rule = pairing.elementwise if self._is_elementwise(node) else rule
        if rule is None or node in self._suspects or any(v.name == "" for v in node.outputs):
            raise Decline("it has no rule for a length")
        inputs = [None if v is None else self._full.get(v) or Full(v) for v in node.inputs]
        for x in filter(None, inputs):
            if x.value in self._raggedness.causes or not x.type:
                raise Decline("an operand is ragged in another way")
        return rule(w, node, *inputs)


def _has(x: Full, sizes: Container[object]) -> bool:
    return any(length.name in sizes for length in x.lengths.values())
