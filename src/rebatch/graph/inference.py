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

from rebatch.graph import attention, einsum, fourier, queries
from rebatch.graph.custom import CustomOperators, is_custom
from rebatch.graph.evaluator import NodeEvaluator
from rebatch.graph.operators import RESHAPING
from rebatch.graph.queries import attribute, operator
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import Shape, Size, dims_of, fixed_shape_of, shape_of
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
_CONSTANT_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32}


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
        if shape is None:
            value.shape = None
        else:
            is_open = [size is None or (isinstance(size, int) and size < 0) for size in shape]
            value.shape = ir.Shape(
                [self._symbols.fresh() if o else s for o, s in zip(is_open, shape, strict=True)]
            )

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
        declared: Mapping[ir.Value, Shape | None],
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
        self, graph: ir.Graph, shapes: Mapping[ir.Value, Sequence[Size] | None]
    ) -> None:
        """Annotate a graph whose inputs have these shapes.

        Files use one name for sizes that differ, and onnxruntime does not hold inputs to it. So a
        name stands only for the first size that has it.
        """
        taken: set[Size] = set()
        for value in graph.inputs:
            shape = shapes[value]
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
                case _ if queries.subgraphs(node):
                    self._annotate_other_subgraphs(node)
                case _:
                    self._infer(node)
                    self._add_missing_shapes(node)
                    if self.custom and is_custom(node):
                        for value, described in self.custom.describe(node).items():
                            self.set_sizes(value, described)
                    for value, shape in attention.corrected_shapes(node).items():
                        self.set_sizes(value, shape)
                    if not node.domain:
                        self._correct_shapes(node)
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

    def _add_missing_shapes(self, node: ir.Node) -> None:
        """Add the shapes that inference leaves out although the operator fixes them."""
        outputs = [value for value in node.outputs if value.name != ""]
        if operator(node) == "MeanVarianceNormalization" and node.inputs[0] is not None:
            outputs[0].type = node.inputs[0].type
            self.set_sizes(outputs[0], shape_of(node.inputs[0]))
        elif operator(node) in ("GreaterOrEqual", "LessOrEqual") and outputs[0].shape is None:
            # Before opset 16 onnx infers no shape for these.
            left, right = map(shape_of, node.inputs)
            if left is not None and right is not None and self.completes_comparisons:
                self.set_sizes(outputs[0], broadcast_shape(left, right))
        elif operator(node) == "STFT" and outputs[0].shape is None:
            # onnx gives up on all sizes if one is open.
            self.set_sizes(outputs[0], _spectrogram_shape(node))
        elif operator(node) in ("RNN", "GRU", "LSTM"):
            for value, rank in zip(node.outputs, (4, 3, 3), strict=False):
                self.set_sizes(value, shape_of(value) or [None] * rank)
        elif node.domain == "ai.onnx.ml" and any(fixed_shape_of(v) is None for v in outputs):
            for value, shape in zip(
                outputs, self._evaluator.probe_shapes(node) or (), strict=False
            ):
                self.set_sizes(value, shape)

    def _correct_shapes(self, node: ir.Node) -> None:
        output = node.outputs[0]
        if _kernel_may_differ(node):
            probed = self._evaluator.probe_shapes(node)
            for k, value in enumerate(v for v in node.outputs if v.name != ""):
                if probed:
                    self.set_sizes(value, probed[k])
                elif shape := shape_of(value):
                    self.set_sizes(value, [*shape[:2], *[None] * len(shape[2:])])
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
        elif _slices_backwards_to_the_end(node):
            self.set_sizes(output, _untouched_sizes(node))
        elif node.op_type == "STFT" and node.inputs[0] is not None:
            output.type = node.inputs[0].type
            self.set_sizes(output, fourier.stft_sizes(node))
        elif node.op_type == "Einsum":
            self.set_sizes(output, einsum.output_sizes(node))
        elif fixed_shape_of(output) is None:
            better = self._symbols.output_sizes(node) or _untouched_sizes(node)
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
        taken = queries.taken_branch(node)
        branches = queries.subgraphs(node) if taken is None else [taken]
        for branch in branches:
            self.annotate_graph(branch)
        for k, value in enumerate(node.outputs):
            first, last = branches[0].outputs[k], branches[-1].outputs[k]
            value.type = first.type or last.type or value.type
            value.const_value = None if taken is None else first.const_value
            self.set_sizes(value, _common_sizes(shape_of(first), shape_of(last)))

    def _annotate_loop(self, node: ir.Node) -> None:
        body = attribute(node, "body")
        for value, source in zip(body.inputs, (None, node.inputs[1]), strict=False):
            self.set_sizes(value, shape_of(source) or shape_of(value) or [])
        carried = len(node.inputs) - 2
        self._widen_carried_shapes(
            body, node.inputs[2:], body.inputs[2:], body.outputs[1:], node.outputs
        )
        trips = queries.constant(node.inputs[0])
        runs_all_trips = trips is not None and trips.item() > 0 and _never_breaks(node, body)
        length = (
            int(trips.item()) if trips is not None and runs_all_trips else self._symbols.fresh()
        )
        for value, item in zip(node.outputs[carried:], body.outputs[1 + carried :], strict=False):
            shape = shape_of(item)
            value.type = item.type or value.type
            self.set_sizes(value, None if shape is None else [length, *shape])

    def _annotate_scan(self, node: ir.Node) -> None:
        body = attribute(node, "body")
        carried = len(node.inputs) - attribute(node, "num_scan_inputs")
        length: Size = None
        for k, (whole, item) in enumerate(
            zip(node.inputs[carried:], body.inputs[carried:], strict=True)
        ):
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
        for k, (value, item) in enumerate(
            zip(node.outputs[carried:], body.outputs[carried:], strict=True)
        ):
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

    def _annotate_other_subgraphs(self, node: ir.Node) -> None:
        for graph in queries.subgraphs(node):
            for value in graph.inputs:
                self.set_sizes(value, _rank_only(value))
            self.annotate_graph(graph)


def scan_axis(node: ir.Node, side: str, index: int) -> int:
    axes = attribute(node, f"scan_{side}_axes")
    return axes[index] if axes else 0


def _spectrogram_shape(stft: ir.Node) -> Shape:
    signal, window = (shape_of(queries.optional_input(stft, k)) or [None] for k in (0, 2))
    given = queries.integers(stft, "frame_length", 3)
    length = given[0] if given else window[0]
    if not isinstance(length, int):
        return [signal[0], None, None, 2]
    return [signal[0], None, length // 2 + 1 if attribute(stft, "onesided", 1) else length, 2]


def _rank_only(value: ir.Value) -> Shape | None:
    shape = dims_of(value)
    return None if shape is None else [None] * len(shape)


def _never_breaks(loop: ir.Node, body: ir.Graph) -> bool:
    """onnxruntime heeds the body's condition even if the node is given none."""

    def is_true(value: ir.Value) -> bool:
        known = queries.constant(value)
        return known is not None and bool(known.all())

    start, keep_going = loop.inputs[1], body.outputs[0]
    while (copy := keep_going.producer()) and operator(copy) == "Identity" and copy.inputs[0]:
        keep_going = copy.inputs[0]
    return (start is None or is_true(start)) and (
        keep_going is body.inputs[1] or is_true(keep_going)
    )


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
        if name in (*_CONSTANT_TYPES, "value_floats"):
            return ir.Tensor(np.array(found.value, _CONSTANT_TYPES.get(name, np.float32)))
    return None


def _is_small(value: ir.Value) -> bool:
    shape, dtype = fixed_shape_of(value), value.dtype
    if shape is None or dtype is None or dtype == ir.DataType.STRING:
        return False
    limit = _MAX_FLOAT_SIZE if dtype.is_floating_point() else queries.MAX_CONSTANT_SIZE
    return math.prod(shape) <= limit and dtype.numpy().isbuiltin == 1


def _is_foldable(value: ir.Value) -> bool:
    return value.const_value is not None and _is_small(value)


def _kernel_may_differ(node: ir.Node) -> bool:
    """Whether onnx's inference and onnxruntime's kernel may round a spatial size differently."""
    if node.op_type in ("Resize", "Upsample"):
        scales = queries.constant(queries.optional_input(node, min(2, len(node.inputs) - 1)))
        return scales is not None and bool((scales % 1).any())
    pads_itself = attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    if node.op_type.endswith("Pool"):
        return bool(attribute(node, "ceil_mode")) or (
            pads_itself and "dilations" in node.attributes
        )
    return node.op_type == "ConvTranspose" and (pads_itself or "output_shape" in node.attributes)


def _slices_backwards_to_the_end(node: ir.Node) -> bool:
    """onnxruntime reads the largest integer as "to the end" for a negative step too."""
    if node.op_type != "Slice":
        return False
    ends, steps = queries.integers(node, "ends", 2), queries.integers(node, "steps", 4)
    bounds = zip(ends or (), steps or (), strict=False)
    return any(step < 0 and end in (2**31 - 1, 2**63 - 1) for end, step in bounds)


def _untouched_sizes(node: ir.Node) -> Shape | None:
    """onnx gives up on every axis of a Slice, Pad or Tile once one bound is computed."""
    shape = shape_of(node.inputs[0]) if node.op_type in ("Slice", "Pad", "Tile") else None
    if not shape:
        return None
    axes = queries.integers(node, "axes", 3)
    if (
        axes == []
        and node.op_type == "Slice"
        and (starts := fixed_shape_of(queries.optional_input(node, 1)))
    ):
        axes = list(range(starts[0]))
    touched = {axis % len(shape) for axis in axes} if axes else range(len(shape))
    return [None if axis in touched else size for axis, size in enumerate(shape)]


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
