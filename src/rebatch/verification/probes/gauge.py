"""An instrumented copy of the original that tells how near a row comes to each condition."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rebatch.graph import instrument, queries
from rebatch.graph.operators import RESHAPING
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import OutOfMemoryError, RunError
from rebatch.sampling.pair import ModelPair
from rebatch.verification.probes.conditions import COMPARISONS, Condition, find_conditions

_PREFIX = "rebatch.gauge."
_MAX_DEPTH = 12  # how many nodes are followed back from a boolean to its comparisons
_MOVING = {*RESHAPING, "Expand", "Transpose", "Slice", "Gather", "ReduceMax", "ReduceMin"}


@dataclass(frozen=True)
class Reading:
    """What one row does. Each array has an entry for each condition."""

    row: Row
    ran: Array  # false where the node lies in a branch that the row does not take
    met: Array
    # The *margin* rises as a row nears a condition, and passes 0 about where it is met.
    margin: Array


class Gauge:
    def __init__(self, pair: ModelPair) -> None:
        model = instrument.open_model(pair.original)
        strings = {
            value.name
            for node in queries.nested(pair.model.graph)
            for value in node.inputs
            if value is not None and value.dtype == ir.DataType.STRING
        }
        builder = _Builder(find_conditions(model), model.opset_imports.get("", 18), strings)
        self.conditions = builder.add_output(model.graph)
        self._output = model.graph.outputs[-1].name or ""
        model.graph.outputs[:] = [model.graph.outputs[-1]]
        RemoveUnusedNodesPass()(model)
        self._session = instrument.start_session(model, pair.settings)

    def read(self, row: Row) -> Reading | None:
        """Return None for a row that the model rejects."""
        try:
            values = self._session.run(row)[self._output].astype(float)
        except (RunError, OutOfMemoryError):
            return None
        values[np.isnan(values)] = -np.inf
        return Reading(row, values[::2] > -np.inf, values[::2] > 0, values[1::2])

    def close(self) -> None:
        """Free the session, so that another model can be loaded."""
        del self._session


class _Builder:
    """Adds two numbers for each condition: one that is positive if it is met, and its margin.

    Both are minus infinity for a node that does not run.
    """

    def __init__(
        self, conditions: Sequence[Condition], opset: int, strings: set[str | None]
    ) -> None:
        self._opset, self._strings, self._numbers = opset, strings, itertools.count()
        self._margins: dict[tuple[ir.Graph, ir.Value | None], ir.Value | None] = {}
        self._by_node: dict[ir.Node, list[Condition]] = {}
        for condition in conditions:
            self._by_node.setdefault(condition.node, []).append(condition)

    def add_output(self, graph: ir.Graph) -> list[Condition]:
        """Append a vector to the graph's outputs, and return the conditions that it describes."""
        conditions, parts = self._measure_graph(graph)
        self._append_output(graph, parts, len(conditions))
        return conditions

    def _measure_graph(self, graph: ir.Graph) -> tuple[list[Condition], list[ir.Value]]:
        conditions: list[Condition] = []
        parts: list[ir.Value] = []
        for node in list(graph):
            for condition in self._by_node.get(node, ()):
                conditions.append(condition)
                parts += self._measure(graph, condition)
            if any(inner in self._by_node for inner in list(queries.nested([node]))[1:]):
                through = self._through_branches if node.op_type == "If" else self._through_loop
                conditions += through(graph, node, parts)
        return conditions, parts

    def _through_branches(
        self, graph: ir.Graph, node: ir.Node, parts: list[ir.Value]
    ) -> list[Condition]:
        first, second = queries.subgraphs(node)
        (in_first, first_parts), (in_second, second_parts) = map(
            self._measure_graph, (first, second)
        )
        count = len(in_first) + len(in_second)
        self._append_output(first, [*first_parts, self._not_run(first, len(in_second))], count)
        self._append_output(second, [self._not_run(second, len(in_first)), *second_parts], count)
        parts.append(self._new_result(node))
        return in_first + in_second

    def _through_loop(
        self, graph: ir.Graph, node: ir.Node, parts: list[ir.Value]
    ) -> list[Condition]:
        """The loop stacks each iteration's vector, and the largest values are kept."""
        conditions = self.add_output(queries.attribute(node, "body"))
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attributes:
                node.attributes[name] = ir.AttrInt64s(name, [*queries.attribute(node, name), 0])
        stacked = self._new_result(node)
        if self._opset < 18:
            parts.append(self._op(graph, "ReduceMax", stacked, axes=[0], keepdims=0))
        else:
            axes = self._constant(graph, np.array([0]))
            parts.append(self._op(graph, "ReduceMax", stacked, axes, keepdims=0))
        return conditions

    def _measure(self, graph: ir.Graph, condition: Condition) -> list[ir.Value]:
        tested, limit = condition.tested, condition.limit
        if limit is not None:
            if not isinstance(limit, ir.Value):
                limit = self._constant(graph, np.array(limit, np.float32))
            operands = (tested, limit) if condition.side == "upper" else (limit, tested)
            return [self._largest(graph, self._difference(graph, *operands))] * 2
        margin = self._margin(graph, tested, _MAX_DEPTH)
        if condition.side == "false":
            tested, margin = (
                self._op(graph, "Not", tested),
                margin and self._op(graph, "Neg", margin),
            )
        is_met = self._largest(graph, self._float(graph, tested))
        return [is_met, self._largest(graph, margin) if margin else is_met]

    def _margin(self, graph: ir.Graph, truth: ir.Value | None, depth: int) -> ir.Value | None:
        """A float tensor that is positive where `truth` is true, if comparisons decide that."""
        node = truth.producer() if truth is not None and depth else None
        if node is None or node.domain or not node.inputs:
            return None
        if (graph, truth) not in self._margins:
            self._margins[graph, truth] = self._margin_of_result(graph, node, depth)
        return self._margins[graph, truth]

    def _margin_of_result(self, graph: ir.Graph, node: ir.Node, depth: int) -> ir.Value | None:
        op = node.op_type
        if op in ("And", "Or"):
            margins = (self._margin(graph, value, depth - 1) for value in node.inputs)
            known = [self._broadcast(graph, m, node.outputs[0]) for m in margins if m]
            if len(known) < 2:
                return next(iter(known), None)
            return self._op(graph, "Min" if op == "And" else "Max", *known)
        if op in COMPARISONS:
            return self._comparison_margin(graph, node, depth)
        if op not in {"Not", "Cast", "ReduceSum", *_MOVING}:
            return None
        inner = self._margin(graph, node.inputs[0], depth - 1)
        if inner is None or op == "Cast":
            return inner
        if op == "Not":
            return self._op(graph, "Neg", inner)
        if op == "ReduceSum":  # a count of true elements, which is positive if any is true
            largest = self._op(graph, "ReduceMax", inner, keepdims=0)
            return self._broadcast(graph, largest, node.outputs[0])
        return self._op(graph, op, inner, *node.inputs[1:], **node.attributes)

    def _comparison_margin(self, graph: ir.Graph, node: ir.Node, depth: int) -> ir.Value | None:
        left, right = node.inputs
        if left is None or right is None or {left.name, right.name} & self._strings:
            return None
        # Exporters write `any` as a count that is above 0, and `all` as such a count that is 0.
        number = queries.constant(right)
        is_count = node.op_type in ("Greater", "Equal") and number is not None and not number.any()
        if is_count and (inner := self._margin(graph, left, depth - 1)):
            inner = self._broadcast(graph, inner, node.outputs[0])
            return inner if node.op_type == "Greater" else self._op(graph, "Neg", inner)
        if node.op_type.startswith("Less"):
            left, right = right, left
        difference = self._difference(graph, left, right)
        if node.op_type == "Equal":
            return self._op(graph, "Neg", self._op(graph, "Abs", difference))
        return difference

    def _broadcast(self, graph: ir.Graph, margin: ir.Value, like: ir.Value) -> ir.Value:
        """Give a margin the shape of `like`. Opset 7 has no Expand, so zeros are added."""
        return self._op(graph, "Add", margin, self._difference(graph, like, like))

    def _difference(self, graph: ir.Graph, left: ir.Value, right: ir.Value) -> ir.Value:
        return self._op(graph, "Sub", self._float(graph, left), self._float(graph, right))

    def _float(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        return self._op(graph, "Cast", value, to=int(ir.DataType.FLOAT))

    def _largest(self, graph: ir.Graph, value: ir.Value) -> ir.Value:
        largest = self._op(graph, "ReduceMax", value, keepdims=0)
        return self._op(graph, "Reshape", largest, self._constant(graph, np.array([1])))

    def _not_run(self, graph: ir.Graph, count: int) -> ir.Value:
        return self._constant(graph, np.full(2 * count, -np.inf, np.float32))

    def _append_output(self, graph: ir.Graph, parts: Sequence[ir.Value], count: int) -> None:
        vector = self._op(graph, "Concat", *parts, axis=0)
        vector.dtype, vector.shape = ir.DataType.FLOAT, ir.Shape([2 * count])
        graph.outputs.append(vector)

    def _new_result(self, node: ir.Node) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = f"{_PREFIX}{next(self._numbers)}"
        return node.outputs[-1]

    def _constant(self, graph: ir.Graph, array: Array) -> ir.Value:
        return self._op(graph, "Constant", value=ir.tensor(array))

    def _op(
        self, graph: ir.Graph, op: str, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        node = ir.node(op, inputs, attributes, name=f"{_PREFIX}{next(self._numbers)}")
        node.outputs[0].name = node.name
        graph.append(node)
        return node.outputs[0]
