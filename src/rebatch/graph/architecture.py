"""A hash that is equal for models whose graphs differ only in the values of their weights."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from rebatch.files.load import SMALL_TENSOR_BYTES
from rebatch.graph import queries
from rebatch.graph.dependence import content_operands, content_sources, reachable
from rebatch.graph.prepare import prepare
from rebatch.graph.shapes import shape_of

# The operands that decide a shape, or which nodes run, and that a float can reach: as it is, or
# through a Cast. Axes need no entry, because `_is_index` recognises them.
_DECIDING = {
    **dict.fromkeys(("ConstantOfShape", "If", "NonZero"), slice(1)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape"), slice(1, 2)),
    **dict.fromkeys(("Resize", "Slice", "Split", "Tile", "TopK", "Upsample"), slice(1, None)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "SplitToSequence"), slice(1, None)),
    "Loop": slice(2),
    "Range": slice(3),
}


def architecture(model: ir.Model) -> str:
    """`model` is changed by `prepare`. Of its weights only the types and shapes are read.

    The nodes are numbered as they are met on the way back from the outputs, so neither their names
    nor their order count.
    """
    opsets = sorted(model.opset_imports.items())
    prepare(model)
    graph = model.graph
    interface = [(v.name, str(v.type), shape_of(v)) for v in (*graph.inputs, *graph.outputs)]
    return _digest([opsets, interface, *_wiring(graph, _constants(graph))])


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _wiring(graph: ir.Graph, constants: dict[ir.Value, str]) -> Iterator[object]:
    met: list[ir.Node] = []
    numbers: dict[ir.Node | ir.Graph | None, int] = {graph: 0}

    def refer(value: ir.Value) -> object:
        value = queries.before_identities(value)
        if value in constants:
            return constants[value]
        if (node := value.producer()) is None:
            inputs = list(value.graph.inputs) if value.graph else []
            return "input", numbers.get(value.graph), value in inputs and inputs.index(value)
        if node not in numbers:
            graphs = [a.value for a in _attributes(node) if a.type == ir.AttributeType.GRAPH]
            for owner in (node, *graphs):
                numbers[owner] = len(numbers)
            met.append(node)
        return numbers[node], value.index()

    yield [refer(value) for value in graph.outputs]
    for node in met:  # which grows meanwhile
        yield _describe(node, refer)


def _constants(graph: ir.Graph) -> dict[ir.Value, str]:
    """Describe each value that is stored, or computed from stored values alone.

    Equal descriptions do not say whether two values are one, because exporters merge weights that
    happen to be equal, such as the zero biases of an untrained model.
    """
    deciding, found = _deciding(graph), {}
    for inner in (graph, *graph.subgraphs()):
        for value in inner.initializers.values():
            if value.const_value is not None:
                found[value] = _describe_tensor(value.const_value, value in deciding)
    for node in queries.nested(graph):
        first = node.outputs[0]
        if queries.operator(node) == "Constant":
            if (tensor := ir.convenience.get_const_tensor(first)) is not None:
                found[first] = _describe_tensor(tensor, first in deciding)
        elif not queries.subgraphs(node) and all(v in found for v in queries.operands(node)):
            if queries.operator(node) == "Identity" and node.inputs[0]:
                found[first] = found[node.inputs[0]]
            elif node.inputs:
                described = _describe(node, found.__getitem__)
                found |= {v: _digest((described, k)) for k, v in enumerate(node.outputs)}
    return found


def _deciding(graph: ir.Graph) -> set[ir.Value]:
    """The values that decide a shape or a branch in the same way for all inputs.

    A condition that depends on the inputs is not followed, since all weights may lie before it.
    """
    varying = {value for inner in (graph, *graph.subgraphs()) for value in inner.inputs}
    deciding: list[ir.Value | None] = []
    for node in queries.nested(graph):
        if not varying.isdisjoint(content_operands(node)):
            varying.update(node.outputs)
        deciding += node.inputs[_DECIDING.get(queries.operator(node), slice(0))]
    return set(reachable(deciding, lambda v: () if v in varying else content_sources(v))) - varying


def _is_index(tensor: ir.TensorProtocol) -> bool:
    """Whether this holds axes, positions, counts or switches, which training does not change.

    Quantised weights have narrower types, and an int32 bias or a mask has an axis.
    """
    if tensor.dtype in (ir.DataType.INT32, ir.DataType.BOOL):
        return tensor.shape.rank() == 0
    return tensor.dtype == ir.DataType.INT64 and tensor.nbytes <= SMALL_TENSOR_BYTES


def _describe_tensor(tensor: ir.TensorProtocol, decides: bool = False) -> str:
    content = tensor.numpy().tolist() if decides or _is_index(tensor) else None
    return _digest((tensor.dtype, tensor.shape.numpy(), content))


def _describe(node: ir.Node, refer: Callable[[ir.Value], object]) -> object:
    def each(values: Iterable[ir.Value | None]) -> list[object]:
        return [None if value is None else refer(value) for value in values]

    def content(attribute: ir.Attr) -> object:
        if attribute.type == ir.AttributeType.GRAPH:
            return len(attribute.value.inputs), each(attribute.value.outputs)
        if attribute.type == ir.AttributeType.TENSOR:
            return _describe_tensor(attribute.value)
        if attribute.type == ir.AttributeType.TENSORS:
            return [_describe_tensor(tensor) for tensor in attribute.value]
        if attribute.type == ir.AttributeType.FLOATS and node.domain == "ai.onnx.ml":
            return len(attribute.value)  # these operators keep their weights in such lists
        return attribute.value

    attributes = [(attribute.name, content(attribute)) for attribute in _attributes(node)]
    return node.domain, node.op_type, each(node.inputs), len(node.outputs), attributes


def _attributes(node: ir.Node) -> list[ir.Attr]:
    return [node.attributes[name] for name in sorted(node.attributes)]
