"""Find the values whose shape may differ between rows. Those have no batched form."""

from __future__ import annotations

from collections.abc import Container, Iterable

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.operators import SHAPE_READING, is_random
from rebatch.graph.shapes import shape_of

# The inputs whose content, not just their shape, decides an output's shape.
_SHAPE_DECIDING_INPUTS = {
    **dict.fromkeys(["NonZero", "Unique", "StringSplit", "StringNormalizer", "Tokenizer"], (0,)),
    **dict.fromkeys(["ImageDecoder", "ConstantOfShape"], (0,)),
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["Reshape", "Expand", "Tile", "TopK", "Compress", "OneHot", "Split"], (1,)),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "Upsample", "CenterCropPad", "AffineGrid"], (1,)),
    **dict.fromkeys(["Col2Im", "DFT", "Pad", "SplitToSequence"], (1,)),
    "If": (0,),  # the branches' shapes may differ
    "MelWeightMatrix": (0, 1),
    "MaxUnpool": (2,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
}


def _shape_deciding(node: ir.Node) -> list[ir.Value | None]:
    """The values whose content decides a shape in this node."""
    name = queries.operator(node)
    if name == "Loop":
        return [*node.inputs[:2], queries.subgraphs(node)[0].outputs[0]]
    positions = _SHAPE_DECIDING_INPUTS.get(name, (1,) if name.startswith("Reduce") else ())
    return [queries.optional_input(node, position) for position in positions]


class Raggedness:
    """`causes` maps each ragged value, in subgraphs too, to the node that makes it ragged."""

    def __init__(
        self, batched: list[ir.Value], shared: list[ir.Value], windows: Container[ir.Node] = ()
    ) -> None:
        """The `windows` have one shape for all rows, although their bounds differ."""
        self._windows = windows
        self.causes: dict[ir.Value, ir.Node] = {}
        self._differing = set(batched)
        # The sizes that all rows share, in the order found, so that the latest can be removed.
        self._common_sizes = dict.fromkeys(
            s for v in (*batched, *shared) for s in shape_of(v) or ()
        )

    def visit(self, graph: Iterable[ir.Node]) -> None:
        for node in graph:
            read = [value for value in node.inputs if value is not None]
            for body in queries.possible_subgraphs(node):
                self._visit_body(node, body)
                read.extend(body.outputs)
            cause = next((self.causes[value] for value in read if value in self.causes), None)
            if not cause and self._decides_own_shape(node):
                cause = node
            differs = is_random(node) or not self._differing.isdisjoint(read)
            # The shape of a value that is not ragged is the same for all rows.
            if differs and (cause or queries.operator(node) not in SHAPE_READING):
                self._differing.update(v for v in node.outputs if v.const_value is None)
            for value in node.outputs:
                self._record(value, cause)

    def _visit_body(self, node: ir.Node, body: ir.Graph) -> None:
        """Visit a body again and again, until nothing more is learnt of its carried values."""
        # A loop's iteration number is the same for all rows.
        skipped = 1 if queries.operator(node) == "Loop" else 0
        inputs = list(body.inputs)[skipped:]
        carried = len(inputs) - queries.attribute(node, "num_scan_inputs", 0)
        sources = list(zip(inputs, node.inputs[skipped:], strict=False))
        sources += zip(inputs[:carried], body.outputs, strict=False)
        known = len(self._common_sizes)
        while True:
            # A size that looked common in the last round may turn out to differ in this one.
            while len(self._common_sizes) > known:
                self._common_sizes.popitem()
            before = len(self._differing), len(self.causes)
            for inner, source in sources:
                if source in self._differing:
                    self._differing.add(inner)
                if source is not None and source in self.causes:
                    self._record(inner, self.causes[source])
            self.visit(body)
            if not inputs or before == (len(self._differing), len(self.causes)):
                return

    def may_cause(self, node: ir.Node) -> bool:
        """Whether a node's result is ragged, and might be so even if its inputs were not."""
        return any(value in self.causes for value in node.outputs) and self._decides_own_shape(node)

    def _decides_own_shape(self, node: ir.Node) -> bool:
        return node not in self._windows and not self._differing.isdisjoint(_shape_deciding(node))

    def differs(self, value: ir.Value) -> bool:
        return value in self._differing

    def size_differs(self, name: str) -> bool:
        return name not in self._common_sizes

    def ragged_axes(self, value: ir.Value) -> list[int]:
        shape = shape_of(value) or ()
        return [k for k, s in enumerate(shape) if isinstance(s, str) and self.size_differs(s)]

    def _record(self, value: ir.Value, cause: ir.Node | None) -> None:
        if cause is None:
            self._common_sizes.update(dict.fromkeys(shape_of(value) or ()))
        elif shape_of(value) is None or self.ragged_axes(value):
            self.causes[value] = cause
