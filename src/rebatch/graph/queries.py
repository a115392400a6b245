"""Questions about a graph that the engine, verification and tuning all ask."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from rebatch.runtime.arrays import Array

MAX_CONSTANT_SIZE = 1 << 20
_BUILT_IN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


def operator(node: ir.Node) -> str:
    """The name to look a node up by. It is empty for a custom operator, whatever that is called."""
    return node.op_type if node.domain in _BUILT_IN_DOMAINS else ""


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def nested(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes and, after each, those of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph)


def nesting(graph: ir.Graph) -> int:
    """How many levels of subgraphs lie below a graph."""
    return max((1 + nesting(inner) for node in graph for inner in subgraphs(node)), default=0)


def captured(graph: ir.Graph) -> list[ir.Value]:
    """The values that a subgraph takes from the graphs around it."""
    own = {*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)}
    used = [*(value for node in graph for value in operands(node)), *graph.outputs]
    return [value for value in dict.fromkeys(used) if value not in own]


def operands(node: ir.Node) -> list[ir.Value]:
    """Everything that a node reads, through its subgraphs too."""
    inner = (value for graph in subgraphs(node) for value in captured(graph))
    return [*(value for value in node.inputs if value is not None), *inner]


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def constant(value: ir.Value | None) -> Array | None:
    """A value's content, if it is known and small enough to reason about."""
    tensor = None if value is None else value.const_value
    return None if tensor is None or tensor.size > MAX_CONSTANT_SIZE else tensor.numpy()


def integers(node: ir.Node, name: str, index: int) -> list[int] | None:
    """A list that is an attribute in older opsets and an input in newer ones.

    It is empty when it was left out, and None when it is computed at run time.
    """
    if name in node.attributes:
        return [int(item) for item in np.ravel(attribute(node, name))]
    if (value := optional_input(node, index)) is None:
        return []
    known = constant(value)
    return None if known is None else [int(item) for item in known.ravel()]


def is_tensor(value: ir.Value) -> bool:
    return value.type is None or isinstance(value.type, ir.TensorType)


def taken_branch(node: ir.Node) -> ir.Graph | None:
    """The branch of an `If` whose condition is known."""
    if node.op_type != "If" or node.domain or (condition := constant(node.inputs[0])) is None:
        return None
    return attribute(node, "then_branch" if condition.item() else "else_branch")


def possible_subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The subgraphs that may run, which leaves out the branch that an `If` never takes."""
    taken = taken_branch(node)
    return subgraphs(node) if taken is None else [taken]


def before_identities(value: ir.Value) -> ir.Value:
    """The value that this one is a copy of, through any number of Identity nodes."""
    while (node := value.producer()) and operator(node) == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    return value


def data_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that a caller feeds. Older files list their weights there too."""
    return [value for value in graph.inputs if value.name not in graph.initializers]


def label(node: ir.Node) -> str:
    """A node's name or, as many have none, that of its first output."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes of the main graph and of the functions, with those of their subgraphs."""
    return [node for body in (model.graph, *model.functions.values()) for node in nested(body)]


def count_nodes(model: ir.Model) -> int:
    return len(all_nodes(model))


def squeezes_every_unit_axis(node: ir.Node) -> bool:
    return operator(node) == "Squeeze" and integers(node, "axes", 1) == []
