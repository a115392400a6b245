"""Annotate one row's graph with types, shapes and constants, in a single pass.

Inference and folding feed each other: a folded `Shape` fixes a Reshape, whose shape folds the next
`Shape`. Shapes stored in the file are often stale, so only the inputs' are read. The graph's
structure is left alone, which lets a loop body be annotated again under wider assumptions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.corrections import corrected_shapes, untouched_sizes
from rebatch.graph.custom import CustomOperators, is_custom
from rebatch.graph.evaluator import NodeEvaluator
from rebatch.graph.operators import RESHAPING
from rebatch.graph.queries import attribute
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import Shape, Size, ValueShapes, fixed_shape_of, shape_of
from rebatch.graph.symbols import Symbols, broadcast_shape
from rebatch.graph.windows import Window, find_windows, proven_sizes
from rebatch.runtime.arrays import Array

# The operators of shape and index arithmetic. DequantizeLinear is left out on purpose: folding it
# would take a quantised model off its integer kernels.
_FOLDED = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Sqrt", "Floor", "Ceil"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or", "Where"),
    *RESHAPING,
    *("Cast", "Transpose", "Concat"),
    *("Slice", "Split", "Gather", "Expand", "Tile", "Range", "ConstantOfShape", "ReduceProd"),
    *("Pad", "ScatterND", "Clip", "Pow", "Reciprocal"),
}
_MAX_FLOAT_SIZE = 1024


class ShapeAnalysis:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self.windows: dict[ir.Node, Window] = {}  # those that `annotate_rows` has found
        # Whether a Squeeze without axes drops the open axes. With None its rank is unknown.
        self.squeezes_open_axes: bool | None = None
        self.custom: CustomOperators | None = None  # without it, their results have no shapes
        self.completes_comparisons = True  # whether to add their shapes, where onnx gives none
        self._evaluator = NodeEvaluator(opsets)
        self._symbols = Symbols(self._evaluator)
        # The carried shapes of the loop that is being annotated, and of the loops inside it.
        self._carried: dict[ir.Graph, list[Shape | None]] = {}

    def set_sizes(self, value: ir.Value, shape: Sequence[Size] | None) -> None:
        """Set a shape. Every open size gets a name, so that equal sizes can be recognised."""
        value.shape = None if shape is None else ir.Shape(map(self._named, shape))

    def _named(self, size: Size) -> int | str:
        if size is None or (isinstance(size, int) and size < 0):
            return self._symbols.fresh()
        return size

    def content(self, value: ir.Value | None) -> Shape | None:
        """The elements of a short tensor of sizes, as far as they are known."""
        return self._symbols.content(value)

    def assumed_sizes(self, node: ir.Node) -> dict[int, int]:
        """The sizes of a node's result, by axis, that are taken as fixed without proof."""
        return self.windows[node].sizes if node in self.windows else {}

    def annotate_rows(
        self,
        graph: ir.Graph,
        shapes: Mapping[ir.Value, Sequence[Size] | None],
        batched: list[ir.Value],
        declared: ValueShapes,
        pad_ragged: bool = False,
    ) -> Raggedness:
        """Infer shapes and raggedness, and again whenever that shows a window not to be ragged."""
        shared = [value for value in graph.inputs if value not in batched]
        while True:
            self.annotate_for(graph, shapes)
            raggedness = Raggedness(batched, shared, self.windows)
            raggedness.visit(graph)
            if not (found := find_windows(graph, raggedness, self.content, declared, pad_ragged)):
                return raggedness
            self.windows |= found

    def annotate_for(
        self, graph: ir.Graph, shapes: Mapping[ir.Value, Sequence[Size] | None] | None = None
    ) -> None:
        """Annotate a graph whose inputs have these shapes, or else the ones that they declare.

        Files use one name for sizes that differ, and onnxruntime does not hold inputs to it. So a
        name stands only for the first size that has it.
        """
        taken: set[Size] = set()
        for value in graph.inputs:
            shape = shape_of(value) if shapes is None else shapes[value]
            sizes: Shape = []
            for size in shape or ():
                sizes.append(None if isinstance(size, str) and size in taken else size)
                taken.add(size)
            self.set_sizes(value, None if shape is None else sizes)
        self.annotate_graph(graph)

    def annotate_graph(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                _set_constant(value, value.const_value)
        self.annotate(graph)

    def annotate(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            for value in node.outputs:
                value.shape = value.const_value = None
                self._symbols.forget(value)
            match (node.domain, node.op_type):
                case ("", "Constant") if (tensor := _constant_tensor(node)) is not None:
                    _set_constant(node.outputs[0], tensor)
                case ("", "Identity") if node.inputs[0] and node.inputs[0].const_value is not None:
                    _set_constant(node.outputs[0], node.inputs[0].const_value)
                case ("", "If"):
                    self._annotate_if(node)
                case ("", "Loop"):
                    self._annotate_loop(node)
                case ("", "Scan") if self.opsets[""] >= 9:
                    self._annotate_scan(node)
                case _ if bodies := queries.subgraphs(node):
                    for body in bodies:
                        for value in body.inputs:
                            self.set_sizes(value, _rank_only(value))
                        self.annotate_graph(body)
                case _:
                    self._annotate_operator(node)

    def _annotate_operator(self, node: ir.Node) -> None:
        self._infer(node)
        if self.custom and is_custom(node):
            corrected: ValueShapes = self.custom.describe(node)
        else:
            corrected = corrected_shapes(node, self._evaluator)
        for value, shape in corrected.items():
            self.set_sizes(value, shape)
        if not node.domain:
            if not corrected:
                self._complete_shape(node)
            self._fold(node)

    def _infer(self, node: ir.Node) -> None:
        known = {size for value in node.inputs for size in shape_of(value) or ()}
        for value, proto in zip(node.outputs, self._evaluator.output_types(node), strict=True):
            if proto is None or not proto.WhichOneof("value"):
                continue
            if not proto.HasField("tensor_type") or proto.tensor_type.elem_type:
                value.type = _type_of(proto) or value.type
            if proto.tensor_type.HasField("shape"):
                self.set_sizes(value, [_size(dim, known) for dim in proto.tensor_type.shape.dim])

    def _complete_shape(self, node: ir.Node) -> None:
        """Apply the corrections that depend on what this analysis assumes or has found."""
        output = node.outputs[0]
        if node.op_type in ("GreaterOrEqual", "LessOrEqual") and output.shape is None:
            # Before opset 16 onnx infers no shape for these.
            left, right = map(shape_of, node.inputs)
            if left is not None and right is not None and self.completes_comparisons:
                self.set_sizes(output, broadcast_shape(left, right))
        elif queries.squeezes_every_unit_axis(node):
            # To onnxruntime an empty list of axes means all unit axes, and to onnx none.
            shape = shape_of(node.inputs[0])
            if self.squeezes_open_axes is None and fixed_shape_of(node.inputs[0]) is None:
                shape = None
            if shape is not None and self.squeezes_open_axes:
                shape = [size for size in shape if isinstance(size, int)]
            self.set_sizes(output, None if shape is None else [size for size in shape if size != 1])
        elif node.op_type == "Range" and node in self.windows:
            self.set_sizes(output, [self.assumed_sizes(node).get(0)])
        elif fixed_shape_of(output) is None:
            better = self._symbols.output_sizes(node) or untouched_sizes(node)
            if better is not None:
                for axis, size in (self.assumed_sizes(node) | proven_sizes(node)).items():
                    better[axis] = size
                self.set_sizes(output, _most_specific(better, shape_of(output)))

    def _fold(self, node: ir.Node) -> None:
        results: Sequence[Array | None] = ()
        if node.op_type in _FOLDED and all(v is None or _is_foldable(v) for v in node.inputs):
            if all(map(_is_small, node.outputs)):
                inputs = [queries.constant(value) for value in node.inputs]
                results = self._evaluator.evaluate(node, inputs) or ()
        else:
            results = self._symbols.propagate(node)
        for value, array in zip(node.outputs, results, strict=False):
            if array is not None:
                _set_constant(value, ir.Tensor(array))

    def _annotate_if(self, node: ir.Node) -> None:
        branches = queries.possible_subgraphs(node)
        for branch in branches:
            self.annotate_graph(branch)
        for k, value in enumerate(node.outputs):
            first, last = branches[0].outputs[k], branches[-1].outputs[k]
            value.type = first.type or last.type or value.type
            value.const_value = first.const_value if len(branches) == 1 else None
            self.set_sizes(value, _common_sizes(shape_of(first), shape_of(last)))

    def _annotate_loop(self, node: ir.Node) -> None:
        body = attribute(node, "body")
        for value, source in zip(body.inputs, (None, node.inputs[1]), strict=False):
            self.set_sizes(value, shape_of(source) or shape_of(value) or [])
        carried = len(node.inputs) - 2
        self._widen_carried_shapes(
            body, node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs
        )
        length = _fixed_trips(node, body) or self._symbols.fresh()
        for value, item in zip(node.outputs[carried:], body.outputs[1 + carried :], strict=False):
            shape = shape_of(item)
            value.type = item.type or value.type
            self.set_sizes(value, None if shape is None else [length, *shape])

    def _annotate_scan(self, node: ir.Node) -> None:
        body = attribute(node, "body")
        carried = len(node.inputs) - attribute(node, "num_scan_inputs")
        length: Size = None
        scanned = zip(node.inputs[carried:], body.inputs[carried:], strict=True)
        for k, (whole, item) in enumerate(scanned):
            if shape := shape_of(whole):
                length = shape.pop(scan_axis(node, "input", k))
            item.type = item.type or (whole and whole.type)
            self.set_sizes(item, shape)
        # The runtime needs the ranks of the body's results. Where inference fails, as it does
        # behind a custom operator, a state still keeps its shape and the rest has the file's rank.
        states = node.inputs[:carried]
        fallbacks = [*map(shape_of, states), *map(_rank_only, body.outputs[carried:])]
        self._widen_carried_shapes(body, states, body.inputs, body.inputs, node.outputs)
        for value, fallback in zip(body.outputs, fallbacks, strict=True):
            if value.shape is None:
                self.set_sizes(value, fallback)
        stacked = zip(node.outputs[carried:], body.outputs[carried:], strict=True)
        for k, (value, item) in enumerate(stacked):
            value.type = item.type or value.type
            if (shape := shape_of(item)) is not None:
                axis = scan_axis(node, "output", k) % (len(shape) + 1)
                self.set_sizes(value, [*shape[:axis], length, *shape[axis:]])

    def _widen_carried_shapes(
        self,
        body: ir.Graph,
        initial: Sequence[ir.Value | None],
        before: Sequence[ir.Value],
        after: Sequence[ir.Value],
        final: Sequence[ir.Value],
    ) -> None:
        """Widen the carried shapes until an iteration keeps them.

        An inner loop is annotated in each round of the outer one. It goes on from what it has
        widened so far, as starting anew would double the work with each level.
        """
        is_outermost = not self._carried
        assumed: list[Shape | None] = [shape_of(value) for value in initial]
        assumed = list(map(_as_open_as, assumed, self._carried.setdefault(body, assumed)))
        while True:
            for value, start, shape in zip(before, initial, assumed, strict=False):
                value.type = (start and start.type) or value.type
                self.set_sizes(value, shape)
            self.annotate_graph(body)
            widened = [_common_sizes(a, shape_of(v)) for a, v in zip(assumed, after, strict=False)]
            if widened == assumed:
                break
            assumed = widened
        self._carried[body] = assumed
        if is_outermost:
            self._carried.clear()
        for value, inner, shape in zip(final, before, assumed, strict=False):
            value.type = inner.type
            self.set_sizes(value, shape)


def scan_axis(node: ir.Node, side: str, index: int) -> int:
    axes = attribute(node, f"scan_{side}_axes")
    return axes[index] if axes else 0


def _rank_only(value: ir.Value) -> Shape | None:
    shape = shape_of(value)
    return None if shape is None else [None] * len(shape)


def _fixed_trips(loop: ir.Node, body: ir.Graph) -> int | None:
    """How many iterations a loop has, if that is a constant and its condition never ends it."""

    def is_true(value: ir.Value) -> bool:
        known = queries.constant(value)
        return known is not None and bool(known.all())

    trips, start = queries.constant(loop.inputs[0]), loop.inputs[1]
    if trips is None or trips.item() <= 0 or (start is not None and not is_true(start)):
        return None
    # onnxruntime heeds the body's condition even if the node is given none.
    keep_going = queries.before_identities(body.outputs[0])
    return int(trips.item()) if keep_going is body.inputs[1] or is_true(keep_going) else None


def _type_of(proto: onnx.TypeProto) -> ir.TypeProtocol | None:
    if proto.sequence_type.elem_type.HasField("map_type"):  # onnx-ir has no map type
        return None
    return ir.serde.deserialize_type_proto_for_type(proto)


def _size(dim: onnx.TensorShapeProto.Dimension, known: set[Size]) -> Size:
    if dim.HasField("dim_value"):
        return dim.dim_value
    return dim.dim_param if dim.dim_param in known else None


def _set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value, value.type = tensor, ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())


def _constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    for name, found in node.attributes.items():
        if name == "value":
            return found.value
        if name.startswith(("value_int", "value_float")):
            return ir.Tensor(np.array(found.value, np.int64 if "int" in name else np.float32))
    return None


def _is_small(value: ir.Value) -> bool:
    shape, dtype = fixed_shape_of(value), value.dtype
    if shape is None or dtype is None or dtype == ir.DataType.STRING:
        return False
    limit = _MAX_FLOAT_SIZE if dtype.is_floating_point() else queries.MAX_CONSTANT_SIZE
    return math.prod(shape) <= limit and dtype.numpy().isbuiltin == 1


def _is_foldable(value: ir.Value) -> bool:
    return value.const_value is not None and _is_small(value)


def _most_specific(first: Shape, second: Shape | None) -> Shape:
    if second is None or len(second) != len(first):
        return first
    return [b if isinstance(b, int) or a is None else a for a, b in zip(first, second, strict=True)]


def _as_open_as(shape: Shape | None, earlier: Shape | None) -> Shape | None:
    if shape is None or earlier is None or len(shape) != len(earlier):
        return None
    return [None if old is None else size for size, old in zip(shape, earlier, strict=True)]


def _common_sizes(first: Shape | None, second: Shape | None) -> Shape | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return [a if a == b else None for a, b in zip(first, second, strict=True)]
