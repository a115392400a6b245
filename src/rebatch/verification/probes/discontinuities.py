"""Find the operators whose result jumps as their input changes, such as Round and ArgMax.

A rounding error in the input of such an operator can change its result by a whole unit, which is
called a *flip*.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from rebatch.graph import instrument, queries
from rebatch.graph.operators import is_discontinuous

# The relative rounding error assumed for one operator. It is several units in the last place, which
# is what a long sum can be off by.
ROUNDING_ERROR = {
    ir.DataType.DOUBLE: 2.0**-48,
    ir.DataType.FLOAT: 2.0**-19,
    ir.DataType.FLOAT16: 2.0**-9,
}
PROBE_PREFIX = "rebatch.probe."
_LOOP_TRACE_OPSET = 10  # following a loop takes a Slice with computed bounds


@dataclass(frozen=True)
class Discontinuity:
    """One float input of a discontinuous operator. Variables of this type are called `site`."""

    key: str  # the name of the probe's output that returns this input
    node: ir.Node  # the node in `ModelPair.model`, which has its types inferred
    operand: int  # the input's position among the node's inputs
    value: ir.Value  # the input itself
    dtype: ir.DataType
    is_looped: bool  # whether the node lies inside a loop
    turn: int | None = None  # inside a loop, which run of the node this is

    @property
    def input_name(self) -> str:
        return self.value.name or ""

    def at(self, turn: int | None) -> Discontinuity:
        """This input in one turn, which has a key of its own."""
        return self if turn is None else replace(self, key=f"{self.key}#{turn}", turn=turn)

    def turn_of(self, key: str) -> int | None:
        """The turn of this input that has the given key, if there is one."""
        own, _, turn = key.partition("#")
        return int(turn) if turn and own == self.key else None


def _is_float(value: ir.Value) -> bool:
    return value.dtype in ROUNDING_ERROR and value.const_value is None and queries.is_tensor(value)


def _nodes_within(nodes: Iterable[ir.Node], entered: Container[str]) -> Iterator[ir.Node]:
    for node in nodes:
        yield node
        for graph in queries.subgraphs(node) if queries.operator(node) in entered else ():
            yield from _nodes_within(graph, entered)


def outside_loops(model: ir.Model) -> list[ir.Node]:
    """The nodes that run at most once, so that each input has one value to override."""
    return list(_nodes_within(model.graph, {"If"}))


def followed_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes whose inputs the probe can observe and override."""
    if model.opset_imports.get("", 0) < _LOOP_TRACE_OPSET:
        return outside_loops(model)
    return list(_nodes_within(model.graph, {"If", "Loop", "Scan"}))


def varying_floats(model: ir.Model) -> set[ir.Value]:
    """The float tensors that depend on the input values, and all those inside subgraphs."""
    inner = (node for node in queries.nested(model.graph) if node.graph is not model.graph)
    values = [*model.graph.inputs, *instrument.computed_values(model).values()]
    values += [value for node in inner for value in node.outputs]
    values += [value for graph in model.graph.subgraphs() for value in graph.inputs]
    return set(filter(_is_float, values))


def find_discontinuities(model: ir.Model) -> list[Discontinuity]:
    floats, run_once = varying_floats(model), set(outside_loops(model))
    found: list[Discontinuity] = []
    for node in filter(is_discontinuous, followed_nodes(model)):
        for k, value in enumerate(node.inputs):
            if value is not None and value.dtype is not None and value in floats:
                key = f"{PROBE_PREFIX}{len(found)}"
                found.append(Discontinuity(key, node, k, value, value.dtype, node not in run_once))
    return found


def has_hidden_discontinuity(model: ir.Model) -> bool:
    """Whether noise could cause a flip in a subgraph that the probe cannot follow."""

    def gets_noise(value: ir.Value | None) -> bool:
        while value and (producer := value.producer()) and queries.operator(producer) == "Cast":
            value = producer.inputs[0]
        return value is not None and _is_float(value) and value not in model.graph.inputs

    hidden = set(queries.nested(model.graph)) - set(followed_nodes(model))
    return any(is_discontinuous(node) and any(map(gets_noise, node.inputs)) for node in hidden)
