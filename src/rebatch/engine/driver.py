"""Walk one row's graph and emit the batched one: copy, apply a rule, or fall back to a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import Builder, takes_input, typed
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.suspects import Suspects
from rebatch.engine.values import SHARED, Batched, Placement, Shared, Value
from rebatch.engine.waiting import Declined, RowLoop
from rebatch.errors import ModelError
from rebatch.graph import queries
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.operators import is_random
from rebatch.graph.shapes import dims_of

Results = Value | Sequence[Value]  # one for each output of a node
Rule = Callable[["Context", Call], Results]
Argument = Value | Sequence[int] | int | None  # plain integers stand for an int64 constant

_FOLDED_SIZE = 1024  # a larger constant is left to the runtime to compute, to keep the file small


@dataclass
class Facts:
    """The facts that the main graph and the subgraphs of one conversion have in common."""

    analysis: ShapeAnalysis
    ragged: dict[ir.Value, ir.Node]
    find_rule: Callable[[str, str, int], Rule | None]  # by domain, operator and opset
    suspects: Suspects
    run_declined: Callable[[Context, Declined], None]  # from `fallback`, which imports this module
    group_levels: int = 0  # how many groups of rows the graph that is being emitted lies within
    # The runtime's fusions depend on which values are constants and on the shapes that the file
    # stores. To get the original's fusions, nothing is folded and these shapes are kept, by name.
    folds: bool = True
    stored_shapes: Mapping[str | None, ir.Shape] = field(default_factory=dict)
    weights: dict[ir.Value, Shared] = field(default_factory=dict)
    # What rules have computed from a weight, or None where they could not.
    derived_weights: dict[tuple[ir.Value, bytes], Shared | None] = field(default_factory=dict)
    # The inputs and conditions of loop bodies that have turned out to differ between rows.
    batched_in_loops: set[ir.Value] = field(default_factory=set)


class Context:
    """One graph being emitted. Rules reach the builder and other rules through it."""

    def __init__(
        self,
        facts: Facts,
        builder: Builder,
        parent: Context | None = None,
        select_rows: Callable[[Batched], Value] | None = None,
        single_row: bool = False,
    ) -> None:
        self.facts, self.builder = facts, builder
        self._parent, self._select_rows, self._single_row = parent, select_rows, single_row
        self._values: dict[ir.Value, Value] = {}
        ragged = () if single_row else facts.ragged
        self.loop = RowLoop(builder, ragged, functools.partial(facts.run_declined, self))

    def child(
        self,
        builder: Builder,
        select_rows: Callable[[Batched], Value] | None = None,
        single_row: bool = False,
    ) -> Context:
        """A subgraph's context. If it runs on some rows only, `select_rows` picks them."""
        return Context(self.facts, builder, self, select_rows, single_row or self._single_row)

    def child_for_rows(self, body: Builder, numbers: ir.Value, **changes: Any) -> Context:
        """The context of a subgraph whose batch is these rows. `changes` apply to its facts."""
        body.batch = body.op("Shape", numbers)

        def select_rows(x: Batched) -> Batched:
            layout = views.default_layout(x.shape)
            return x.batched(body, views.take_rows(body, x, layout, numbers), layout)

        return Context(replace(self.facts, **changes), body, self, select_rows, self._single_row)

    def bind(self, originals: Iterable[ir.Value], values: Iterable[Value]) -> None:
        self._values.update(zip(originals, values, strict=False))

    def lookup(self, original: ir.Value) -> Value:
        if original in self._values:
            return self._values[original]
        if original.const_value is not None and original.producer() is None:
            return self._weight(original)
        if self._parent is None:
            raise ModelError(f"The graph reads {original.name!r}, which nothing in it produces.")
        self._values[original] = self.import_value(self._parent.lookup(original))
        return self._values[original]

    def import_value(self, outer: Value) -> Value:
        """A value of the enclosing graph, restricted to the rows that this graph runs on."""
        if self._select_rows and isinstance(outer, Batched):
            return self._select_rows(outer)
        return outer

    def run(self, graph: ir.Graph, inputs: Sequence[Value] = ()) -> list[Value]:
        self.bind(graph.inputs, inputs)
        for node in graph:
            self.emit_node(node)
        return [self.lookup(value) for value in graph.outputs]

    def loop_all(self, graph: ir.Graph, reason: str) -> None:
        """Put the whole graph into one per-row loop."""
        for node in graph:
            self.bind(node.outputs, self.loop.add(node, reason))

    def emit_declined(self, declined: Declined) -> None:
        """Emit the nodes that an enclosing graph has declined."""
        for node in declined.nodes:
            self.emit_node(node)
            for alias, original in declined.aliases.items():
                if original in node.outputs:
                    self.bind([alias], [self.lookup(original)])

    def emit_node(self, node: ir.Node) -> None:
        """Emit one node of the original, batched if possible and in the per-row loop if not."""
        if (branch := queries.taken_branch(node)) is not None:
            self.bind(node.outputs, self.run(branch))
        else:
            try:
                self.loop.decline_if_bound_to_loop(node)
                self.dispatch(node)
            except Decline as reason:
                if self._single_row:  # a row could not be picked, and another loop would not help
                    raise
                self.bind(node.outputs, self.loop.add(node, str(reason)))
        for output in node.outputs:
            self.loop.note_alias(output, self._values.get(output))
        self.loop.visited.update(queries.nested([node]))

    def dispatch(self, node: ir.Node) -> None:
        """Batch one node without a loop, or raise `Decline`."""
        if all(_is_stored_as_constant(node, value, self.facts.folds) for value in node.outputs):
            self.bind(node.outputs, map(self._weight, node.outputs))
            return
        inputs = [None if value is None else self.lookup(value) for value in node.inputs]
        call = Call(node, inputs, self.builder)
        emitted = len(self.builder.drafts)
        results = self._apply_rule(call) if self._differs_between_rows(node) else self._copy(call)
        self.bind(node.outputs, results)
        self._keep_names(node, results, emitted)

    def view(self, value: Value, layout: Placement) -> ir.Value:
        return views.view(self.builder, value, layout)

    def constant(self, content: Any, dtype: ir.DataType = ir.DataType.INT64) -> Shared:
        value = self.builder.constant(content, dtype)
        return Shared(np.shape(content), dtype, value, value.const_value)

    def apply(self, op_type: str, *inputs: Argument, **attributes: Any) -> Value:
        """Apply an operator to each row, batched. This lets a rule build on other rules."""
        return self.apply_all(op_type, inputs, attributes)[0]

    def cast(self, x: Value, dtype: ir.DataType) -> Value:
        return self.apply("Cast", x, to=int(dtype))

    def apply_all(
        self, op_type: str, inputs: Sequence[Argument], attributes: dict[str, Any], outputs: int = 1
    ) -> list[Value]:
        self.builder.require(op_type)
        axes = attributes.get("axes")
        if axes is not None and takes_input(op_type, "axes", self.builder.opset):
            inputs, attributes = [*inputs, axes], attributes | {"axes": None}
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        operands = [None if value is None else self.placeholder(value) for value in values]
        listed = ir.convenience.convert_attributes(attributes)
        node = ir.Node("", op_type, operands, listed, num_outputs=outputs)
        self.facts.analysis.annotate([node])
        self.dispatch(node)
        return [self.lookup(value) for value in node.outputs]

    def placeholder(self, value: Value, original: ir.Value | None = None) -> ir.Value:
        """A value for a one-row node to read, which this context maps to `value`."""
        original = typed(original or ir.Value(), value.dtype, None)
        self.facts.analysis.set_sizes(original, value.shape)
        original.const_value = value.tensor if isinstance(value, Shared) else None
        self.bind([original], [value])
        return original

    def _differs_between_rows(self, node: ir.Node) -> bool:
        if self._single_row:
            return False
        if any(isinstance(self.lookup(value), Batched) for value in queries.operands(node)):
            return True
        return any(map(is_random, queries.nested([node])))

    def _apply_rule(self, call: Call) -> Sequence[Value]:
        node = call.node
        if node in self.facts.suspects:
            raise Decline("its rule gave other results than the original")
        opset = self.builder.opsets.get(node.domain, 1)
        if (rule := self.facts.find_rule(node.domain, node.op_type, opset)) is None:
            raise Decline("the operator has no batching rule")
        results = rule(self, call)
        results = [results] if isinstance(results, Value) else results
        if any(value.name != "" for value in node.outputs[len(results) :]):
            raise Decline("its rule does not support one of its optional outputs")
        return results

    def _copy(self, call: Call) -> Sequence[Value]:
        bodies = {
            name: self._copy_graph(found.value)
            for name, found in call.node.attributes.items()
            if found.type == ir.AttributeType.GRAPH
        }
        outputs = call.emit(call.shared_except(), **bodies)
        for original, value in zip(call.node.outputs, outputs, strict=False):
            if original.name in self.facts.stored_shapes and original.type is not None:
                value.type, value.shape = original.type, self.facts.stored_shapes[original.name]
        for axis, size in self.facts.analysis.assumed_sizes(call.node).items():
            outputs = [self.builder.assert_axis_size(outputs[0], axis, size)]
        return [call.shared_result(value, index) for index, value in enumerate(outputs)]

    def _copy_graph(self, graph: ir.Graph) -> Builder:
        body = self.builder.subgraph()
        inputs = []
        for original in queries.data_inputs(graph):
            value = body.input(None, dims_of(original))
            value.type = original.type
            inputs.append(Shared(dims_of(original), original.dtype, value))
        results = self.child(body, single_row=True).run(graph, inputs)
        for original, result in zip(graph.outputs, results, strict=True):
            if queries.is_tensor(original):
                body.output(self.view(result, SHARED), original.dtype, result.shape)
            else:
                body.non_tensor_output(self.view(result, SHARED), original.type)
        return body

    def _weight(self, original: ir.Value) -> Shared:
        tensor = original.const_value
        assert tensor is not None
        known = self.facts.weights.get(original)
        if known is None or known.tensor is not tensor:
            value = ir.Value(name=original.name, const_value=tensor)
            known = Shared(tuple(tensor.shape.numpy()), tensor.dtype, value, tensor)
            self.facts.weights[original] = known
        return known

    def _keep_names(self, node: ir.Node, results: Sequence[Value], emitted: int) -> None:
        """Keep the original's value names, so verification can find the first divergent node."""
        fresh = {value for draft in self.builder.drafts[emitted:] for value in draft.outputs}
        for original, result in zip(node.outputs, results, strict=False):
            tensors = [result.value] if isinstance(result, Shared) else []
            tensors += result.views.values() if isinstance(result, Batched) else []
            if tensors and tensors[0] in fresh and tensors[0].name is None and original.name:
                tensors[0].name = original.name


def _is_stored_as_constant(node: ir.Node, value: ir.Value, folds: bool) -> bool:
    tensor = value.const_value
    is_literal = queries.operator(node) == "Constant"
    return tensor is not None and (is_literal or (folds and tensor.size <= _FOLDED_SIZE))
