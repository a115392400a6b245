"""List or replace all the tensors that a model stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir


def stored_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    found: list[ir.TensorProtocol] = []

    def collect(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace_tensors(model, collect)
    return found


def stored_bytes(model: ir.Model) -> int:
    """The size of a model's weights, whether they lie in its own file or in others."""
    return sum(tensor.nbytes for tensor in stored_tensors(model))


def replace_tensors(
    model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Pass initializers and tensor attributes, in subgraphs and functions too, through `change`."""
    for graph in _graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, change(attribute.value))


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()
