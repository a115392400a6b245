"""The per-row loop that makes every operator correct, with or without a rule.

Declined nodes are held back until a rule needs one of their results, so that neighbours get one
`Loop`. `Scan` would need the results' shapes, which are unknown for custom operators.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Protocol

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import Builder, Draft
from rebatch.engine.decline import Decline
from rebatch.engine.values import STACKED, Batched, Shared, Value
from rebatch.graph import queries
from rebatch.graph.shapes import dims_of
from rebatch.results import LoopedNode


class Scope(Protocol):
    """What a per-row loop needs of the graph that is being emitted. The driver provides it."""

    builder: Builder

    @property
    def sees_batch(self) -> bool: ...
    def bind(self, originals: Iterable[ir.Value], values: Iterable[Value]) -> None: ...
    def bound(self, original: ir.Value) -> Value | None: ...
    def lookup(self, original: ir.Value) -> Value: ...
    def emit_node(self, node: ir.Node) -> None: ...
    def run_in_groups(
        self,
        nodes: Sequence[ir.Node],
        waiting: dict[ir.Value, Batched],
        aliases: dict[ir.Value, ir.Value],
    ) -> None: ...
    def child(
        self, builder: Builder, select_rows: Callable[[Batched], Value], single_row: bool
    ) -> Scope: ...


class Collector(Protocol):
    """Receives the rows of a ragged value, and their shapes, from a per-row loop."""

    def adjusted(self, body: Builder, row: ir.Value) -> ir.Value: ...
    def __call__(self, rows: ir.Value, shapes: ir.Value) -> None: ...


def open_loop(builder: Builder) -> tuple[Builder, ir.Value]:
    """Start a `Loop`. Returns its body and the iteration number."""
    body = builder.subgraph()
    row = body.input(ir.DataType.INT64, ())
    for _ in range(2):  # the condition, and a flag: before opset 11 a loop must carry something
        body.output(body.input(ir.DataType.BOOL, ()), ir.DataType.BOOL, ())
    return body, row


def close_loop(
    builder: Builder, body: Builder, carried: Sequence[ir.Value] = (), count: ir.Value | None = None
) -> Draft:
    """Emit a `Loop` that runs `count` times, or by default once for each row.

    Its first output is the flag of `open_loop`. The carried values and the stacked results follow.
    """
    true = builder.constant(True, ir.DataType.BOOL)
    inputs = [builder.squeeze(builder.batch if count is None else count, 0), true, true, *carried]
    return builder.node("Loop", inputs, {"body": body}, len(body.outputs) - 1)


def collect(builder: Builder, body: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Carry a sequence that gains `value` in each iteration. Returns its initial value."""
    items = body.input(None, None)
    body.outputs.append(body.op("SequenceInsert", items, value))
    items.type = body.outputs[-1].type = ir.SequenceType(ir.TensorType(dtype))
    return builder.op("SequenceEmpty", dtype=int(dtype))


class RowLoop:
    """The declined nodes of one graph that are not emitted yet."""

    def __init__(self, context: Scope, ragged: Container[ir.Value]) -> None:
        self._context, self._ragged = context, ragged
        self.visited: set[ir.Node] = set()
        self._nodes: list[tuple[ir.Node, str]] = []
        self._waiting: dict[ir.Value, Batched] = {}
        self._origins: dict[Value | None, ir.Value] = {}  # each waiting value's node output
        self._aliases: dict[ir.Value, ir.Value] = {}
        self._unstackable: list[ir.Value] = []  # ragged values and sequences
        # A ragged result leaves the loop in a sequence, if a callback is registered for it here.
        self.collectors: dict[ir.Value, Collector] = {}

    def decline_if_bound_to_loop(self, node: ir.Node) -> None:
        """Keep a node in the loop as long as a value that cannot be stacked has a use left."""
        if any(value in self._ragged for value in node.outputs) and self._context.sees_batch:
            raise Decline("the shape of its result may differ between rows")
        if not self._unstackable or self._waiting.keys().isdisjoint(queries.operands(node)):
            return
        if all(value.const_value is not None for value in node.outputs):
            return
        self._unstackable = [value for value in self._unstackable if self._has_uses_left(value)]
        if self._unstackable:
            raise Decline("it lies between nodes that work on ragged values or sequences")

    def holds_back(self, values: Iterable[ir.Value]) -> bool:
        """Whether one of these values waits in a loop that cannot end yet."""
        is_waiting = not self._waiting.keys().isdisjoint(values)
        return is_waiting and any(map(self._has_uses_left, self._unstackable))

    def add(self, node: ir.Node, reason: str) -> None:
        self._nodes.append((node, reason))
        for original in node.outputs:
            dtype = original.dtype if queries.is_tensor(original) else None
            value = Batched(dims_of(original), dtype, self._context.builder, STACKED)
            value.compute = self.close
            self._origins[value] = original
            self._wait_for(original, value)
        self._context.bind(node.outputs, [self._waiting[original] for original in node.outputs])

    def note_aliases(self, outputs: Iterable[ir.Value]) -> None:
        """Record outputs that only rename a waiting value, as those of Identity do.

        An `If` whose condition is a constant can do the same.
        """
        for alias in outputs if self._waiting else ():
            value = self._context.bound(alias)
            if alias not in self._waiting and value in self._origins:
                self._aliases[alias] = self._origins[value]
                self._wait_for(alias, self._waiting[self._origins[value]])

    def close(self) -> None:
        """Emit the loop."""
        context, outer = self._context, self._context.builder
        nodes, waiting, aliases = self._nodes, self._waiting, self._aliases
        self._nodes, self._waiting, self._aliases, self._unstackable = [], {}, {}, []
        self._origins = {}
        for value in waiting.values():
            value.compute = None
        if self.collectors.keys().isdisjoint(waiting):
            with contextlib.suppress(Decline):
                context.run_in_groups([node for node, _ in nodes], waiting, aliases)
                return
        body, row = open_loop(outer)

        def one_row(value: Batched) -> Value:
            return Shared(value.shape, value.dtype, views.take_rows(body, value, STACKED, row))

        inner = context.child(body, one_row, single_row=True)
        for node, _ in nodes:
            inner.emit_node(node)
            for alias, original in aliases.items():
                if original in node.outputs:
                    inner.bind([alias], [inner.lookup(original)])

        def computed(original: ir.Value) -> ir.Value:
            value = inner.lookup(original)
            assert isinstance(value, Shared)
            return value.value

        collected = [original for original in self.collectors if original in waiting]
        stacked = [
            v for v in waiting if v.name != "" and v not in aliases and self._is_stackable(v)
        ]
        kept = {v: self.collectors[v].adjusted(body, computed(v)) for v in collected}
        empties = [collect(outer, body, kept[v], waiting[v].type) for v in collected]
        for original in stacked:
            body.output(computed(original), waiting[original].dtype, waiting[original].shape)
        for original in collected:
            body.output(body.op("Shape", kept[original]), ir.DataType.INT64, (None,))
        loop = close_loop(outer, body, empties)
        results = loop.outputs[1:]
        loop.loops = [
            LoopedNode(node=queries.label(node), operator=node.op_type, reason=reason)
            for node, reason in nodes
        ]
        for original, result in zip(stacked, results[len(collected) :], strict=False):
            waiting[original].views[STACKED] = result
            result.name = original.name
        shapes = results[len(collected) + len(stacked) :]
        for original, rows, shape in zip(collected, results, shapes, strict=False):
            self.collectors[original](rows, shape)

    def _wait_for(self, original: ir.Value, value: Batched) -> None:
        self._waiting[original] = value
        if not self._is_stackable(original):
            self._unstackable.append(original)

    def _is_stackable(self, original: ir.Value) -> bool:
        return queries.is_tensor(original) and original not in self._ragged

    def _has_uses_left(self, value: ir.Value) -> bool:
        return value.is_graph_output() or any(u.node not in self.visited for u in value.uses())
