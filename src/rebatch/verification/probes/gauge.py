"""An instrumented copy of the original that tells how near a row comes to each condition."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rebatch.graph import instrument, queries
from rebatch.graph.editor import Editor
from rebatch.graph.operators import RESHAPING
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.faults import OutOfMemoryError, RunError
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
        by_node: dict[ir.Node, list[Condition]] = {}
        for condition in find_conditions(model):
            by_node.setdefault(condition.node, []).append(condition)
        self.conditions = _Meter(Editor(model.graph, _PREFIX), by_node, strings).add_output()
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


class _Meter:
    """Adds two numbers for each condition: one that is positive if it is met, and its margin.

    Both are minus infinity for a node that does not run. Each subgraph has a meter of its own.
    """

    def __init__(
        self, editor: Editor, by_node: Mapping[ir.Node, list[Condition]], strings: set[str | None]
    ) -> None:
        self._editor, self._op, self._by_node, self._strings = editor, editor.op, by_node, strings
        self._margins: dict[ir.Value | None, ir.Value | None] = {}
        self._parts: list[ir.Value] = []
        self.conditions: list[Condition] = []
        for node in list(editor.graph):
            for condition in by_node.get(node, ()):
                self.conditions.append(condition)
                self._parts += self._measure(condition)
            if any(inner in by_node for inner in list(queries.nested([node]))[1:]):
                through = self._through_branches if node.op_type == "If" else self._through_loop
                self._parts.append(through(node))

    def add_output(self, before: int = 0, after: int = 0) -> list[Condition]:
        """Append a vector to the graph's outputs, and return the conditions that it describes.

        It has room for so many conditions of another branch `before` and `after` them.
        """
        first, last = (np.full(2 * count, -np.inf, np.float32) for count in (before, after))
        vector = self._op("Concat", first, *self._parts, last, axis=0)
        count = before + len(self.conditions) + after
        vector.dtype, vector.shape = ir.DataType.FLOAT, ir.Shape([2 * count])
        self._editor.graph.outputs.append(vector)
        return self.conditions

    def _inside(self, graph: ir.Graph) -> _Meter:
        return _Meter(self._editor.at_end(graph), self._by_node, self._strings)

    def _through_branches(self, node: ir.Node) -> ir.Value:
        first, second = map(self._inside, queries.subgraphs(node))
        self.conditions += first.add_output(after=len(second.conditions))
        self.conditions += second.add_output(before=len(first.conditions))
        return self._editor.add_result(node)

    def _through_loop(self, node: ir.Node) -> ir.Value:
        """The loop stacks each iteration's vector, and the largest values are kept."""
        self.conditions += self._inside(queries.attribute(node, "body")).add_output()
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attributes:
                node.attributes[name] = ir.AttrInt64s(name, [*queries.attribute(node, name), 0])
        return self._op("ReduceMax", self._editor.add_result(node), axes=[0], keepdims=0)

    def _measure(self, condition: Condition) -> list[ir.Value]:
        tested, limit = condition.tested, condition.limit
        if limit is not None:
            if not isinstance(limit, ir.Value):
                limit = self._editor.constant(limit, ir.DataType.FLOAT)
            operands = (tested, limit) if condition.side == "upper" else (limit, tested)
            return [self._largest(self._difference(*operands))] * 2
        margin = self._margin(tested, _MAX_DEPTH)
        if condition.side == "false":
            tested, margin = self._op("Not", tested), margin and self._op("Neg", margin)
        is_met = self._largest(self._float(tested))
        return [is_met, self._largest(margin) if margin else is_met]

    def _margin(self, truth: ir.Value | None, depth: int) -> ir.Value | None:
        """A float tensor that is positive where `truth` is true, if comparisons decide that."""
        node = truth.producer() if truth is not None and depth else None
        if node is None or node.domain or not node.inputs:
            return None
        if truth not in self._margins:
            self._margins[truth] = self._margin_of_result(node, depth)
        return self._margins[truth]

    def _margin_of_result(self, node: ir.Node, depth: int) -> ir.Value | None:
        op = node.op_type
        if op in ("And", "Or"):
            margins = (self._margin(value, depth - 1) for value in node.inputs)
            known = [self._broadcast(m, node.outputs[0]) for m in margins if m]
            if len(known) < 2:
                return next(iter(known), None)
            return self._op("Min" if op == "And" else "Max", *known)
        if op in COMPARISONS:
            return self._comparison_margin(node, depth)
        if op not in {"Not", "Cast", "ReduceSum", *_MOVING}:
            return None
        inner = self._margin(node.inputs[0], depth - 1)
        if inner is None or op == "Cast":
            return inner
        if op == "Not":
            return self._op("Neg", inner)
        if op == "ReduceSum":  # a count of true elements, which is positive if any is true
            largest = self._op("ReduceMax", inner, keepdims=0)
            return self._broadcast(largest, node.outputs[0])
        return self._editor.like(node, inner, *node.inputs[1:])

    def _comparison_margin(self, node: ir.Node, depth: int) -> ir.Value | None:
        left, right = node.inputs
        if left is None or right is None or {left.name, right.name} & self._strings:
            return None
        # Exporters write `any` as a count that is above 0, and `all` as such a count that is 0.
        number = queries.constant(right)
        is_count = node.op_type in ("Greater", "Equal") and number is not None and not number.any()
        if is_count and (inner := self._margin(left, depth - 1)):
            inner = self._broadcast(inner, node.outputs[0])
            return inner if node.op_type == "Greater" else self._op("Neg", inner)
        if node.op_type.startswith("Less"):
            left, right = right, left
        difference = self._difference(left, right)
        if node.op_type == "Equal":
            return self._op("Neg", self._op("Abs", difference))
        return difference

    def _broadcast(self, margin: ir.Value, like: ir.Value) -> ir.Value:
        """Give a margin the shape of `like`. Opset 7 has no Expand, so zeros are added."""
        return self._op("Add", margin, self._difference(like, like))

    def _difference(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self._op("Sub", self._float(left), self._float(right))

    def _float(self, value: ir.Value) -> ir.Value:
        return self._editor.cast(value, ir.DataType.FLOAT)

    def _largest(self, value: ir.Value) -> ir.Value:
        largest = self._op("ReduceMax", value, keepdims=0)
        return self._op("Reshape", largest, [1])
