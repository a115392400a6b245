"""Hold declined nodes back until a rule needs a result, so that neighbours share one loop."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from rebatch.engine.builder import Builder
from rebatch.engine.decline import Decline
from rebatch.engine.values import STACKED, Batched, Value
from rebatch.graph import queries


@dataclass
class Declined:
    """The nodes of one per-row loop, each with its reason, and the results that wait for it."""

    nodes: dict[ir.Node, str] = field(default_factory=dict)
    waiting: dict[ir.Value, Batched] = field(default_factory=dict)
    aliases: dict[ir.Value, ir.Value] = field(default_factory=dict)  # each renames a node's output


class RowLoop:
    """The loop of one graph that is not emitted yet. `emit` is called once a result is needed."""

    def __init__(
        self, builder: Builder, ragged: Container[ir.Value], emit: Callable[[Declined], None]
    ) -> None:
        self._builder, self._ragged, self._emit = builder, ragged, emit
        self.visited: set[ir.Node] = set()
        self._declined = Declined()
        self._origins: dict[Value | None, ir.Value] = {}  # each waiting value's node output
        self._unstackable: list[ir.Value] = []  # ragged values and sequences

    def decline_if_bound_to_loop(self, node: ir.Node) -> None:
        """Keep a node in the loop as long as a value that cannot be stacked has a use left."""
        if any(value in self._ragged for value in node.outputs):
            raise Decline("the shape of its result may differ between rows")
        if not self._unstackable or not self._is_waiting(queries.operands(node)):
            return
        if all(value.const_value is not None for value in node.outputs):
            return
        self._unstackable = [value for value in self._unstackable if self._has_uses_left(value)]
        if self._unstackable:
            raise Decline("it lies between nodes that work on ragged values or sequences")

    def holds_back(self, values: Iterable[ir.Value]) -> bool:
        """Whether one of these values waits in a loop that cannot end yet."""
        return self._is_waiting(values) and any(map(self._has_uses_left, self._unstackable))

    def add(self, node: ir.Node, reason: str) -> list[Batched]:
        """Put a node into the loop, and return its results."""
        self._declined.nodes[node] = reason
        for original in node.outputs:
            row = Value.of(original)
            value = Batched(row.shape, row.dtype, self._builder, STACKED)
            value.compute = lambda: self._emit(self.close())
            self._origins[value] = original
            self._wait_for(original, value)
        return [self._declined.waiting[original] for original in node.outputs]

    def note_alias(self, output: ir.Value, value: Value | None) -> None:
        """Record an output if it only renames a waiting value, as that of Identity does.

        An `If` whose condition is a constant can do the same.
        """
        waiting = self._declined.waiting
        if value in self._origins and output not in waiting:
            self._declined.aliases[output] = self._origins[value]
            self._wait_for(output, waiting[self._origins[value]])

    def close(self) -> Declined:
        """Hand over the nodes so far, for the caller to emit. Later ones get another loop."""
        declined = self._declined
        self._declined, self._origins, self._unstackable = Declined(), {}, []
        for value in declined.waiting.values():
            value.compute = None
        return declined

    def is_stackable(self, original: ir.Value) -> bool:
        return queries.is_tensor(original) and original not in self._ragged

    def _is_waiting(self, values: Iterable[ir.Value]) -> bool:
        return not self._declined.waiting.keys().isdisjoint(values)

    def _wait_for(self, original: ir.Value, value: Batched) -> None:
        self._declined.waiting[original] = value
        if not self.is_stackable(original):
            self._unstackable.append(original)

    def _has_uses_left(self, value: ir.Value) -> bool:
        return value.is_graph_output() or any(u.node not in self.visited for u in value.uses())
