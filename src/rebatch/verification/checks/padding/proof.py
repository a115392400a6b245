"""Show, node by node, that padding a row changes none of its real places, whatever the row holds.

Each value keeps the span of its elements in its real places and in its padded ones. A node that
reduces or mixes a padded axis passes only if those spans make the padded places neutral.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from pathlib import Path

import onnx_ir as ir

from rebatch.errors import ModelError
from rebatch.graph import instrument, queries
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.shapes import declared_shape
from rebatch.results import Padding
from rebatch.runtime.arrays import Row
from rebatch.settings import RuntimeSettings
from rebatch.verification.checks.padding import observation, routes, spans
from rebatch.verification.checks.padding.observation import REAL, Seen, regions
from rebatch.verification.checks.padding.routes import Label, Route, Step
from rebatch.verification.checks.padding.spans import Span

# The operands that only say how large a result is, and so may hold the padded length.
_SIZES = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Range": 1, "Slice": 2}


def doubt(
    original: Path, settings: RuntimeSettings, padding: Padding, cases: Iterable[tuple[Row, int]]
) -> str:
    """Where padding is not shown to be harmless, or "" if it is shown everywhere.

    Each case is a row and a length to pad it to.
    """
    # Open sizes stay open here, so that no length is folded into a constant.
    model = instrument.open_model(original)
    shapes = {value: declared_shape(value) for value in model.graph.inputs}
    ShapeAnalysis(model.opset_imports).annotate_for(model.graph, shapes)
    try:
        seen = observation.observe(original, settings, model.graph, padding, cases)
    except ModelError as error:
        return f"the padded places cannot be followed through the original. {error}".rstrip(".")
    return _Proof(model, padding, seen).doubt()


class _Proof:
    def __init__(self, model: ir.Model, padding: Padding, seen: dict[ir.Value, Seen]) -> None:
        self._graph, self._opset, self._known = model.graph, model.opset_imports[""], seen
        self._data = observation.data_values(model.graph, padding)
        self._lengths: set[ir.Value] = set()  # the values that are computed from the padded length
        for value in self._data.intersection(model.graph.inputs):
            real = spans.fitted(spans.FINITE, [], value.dtype, is_real=True)
            fill = real if value.dtype == ir.DataType.STRING else spans.ZERO
            seen[value].spans = {r: fill if r else real for r in regions(seen[value].padded)}

    def doubt(self) -> str:
        for node in self._graph:
            if reason := self._follow(node):
                name = repr(node.name) if node.name else f"that computes {node.outputs[0].name!r}"
                return f"the {node.op_type} node {name} {reason}"
        for value in self._graph.outputs:
            if value in self._lengths:
                return f"the output {value.name!r} is computed from the padded length"
        return ""

    def _seen(self, value: ir.Value) -> Seen:
        if value not in self._known:
            found = self._known[value] = Seen()
            if (tensor := value.const_value) is not None:
                found.add_shapes((shape := tuple(tensor.shape.numpy())), shape)
                found.spans[REAL] = spans.span_of(tensor.numpy())
        return self._known[value]

    def _is_padded(self, values: Iterable[ir.Value]) -> bool:
        return any(self._seen(v).padded or not self._seen(v).is_regular for v in values)

    def _follow(self, node: ir.Node) -> str:
        """Work out the spans of a node's results, or say why they may depend on the padding."""
        results = [
            v for v in node.outputs if v.const_value is None and (v.uses() or v.is_graph_output())
        ]
        if self._holds_length(node, results):
            self._lengths.update(results)
            return ""
        operands, size = queries.operands(node), _SIZES.get(queries.operator(node))
        others = operands if size is None else (*node.inputs[:size], *node.inputs[size + 1 :])
        if results and not self._lengths.isdisjoint(others) and not self._picks_other_sizes(node):
            return "computes with the padded length"
        reads = [] if queries.operator(node) == "Shape" else operands
        for value in results:
            step = Step(node, node.outputs.index(value), self._seen, self._opset)
            is_plain = all(
                self._seen(v).shapes and self._seen(v).is_regular for v in (*operands, value)
            )
            route = routes.route(step) if is_plain else None
            if self._is_padded([*reads, value]) and (reason := self._leak(step, route)):
                return reason
            for region in regions(step.result.padded):
                step.result.spans.setdefault(region, self._span(step, route, region))
        return ""

    def _holds_length(self, node: ir.Node, results: Collection[ir.Value]) -> bool:
        """Whether a node reads the padded length from a shape, or only calculates with it."""
        operands = queries.operands(node)
        if queries.operator(node) == "Shape":
            return any(self._seen(value).varies for value in results)
        if queries.operator(node) == "Size":
            return self._is_padded(operands)
        if self._lengths.isdisjoint(operands) or self._picks_other_sizes(node):
            return False
        return self._data.isdisjoint(operands) and not self._is_padded([*operands, *results])

    def _picks_other_sizes(self, node: ir.Node) -> bool:
        if queries.operator(node) not in ("Gather", "Slice") or node.inputs[0] is None:
            return False
        source = node.inputs[0].producer()
        return (
            source is not None
            and queries.operator(source) == "Shape"
            and all(value is None or value.const_value is not None for value in node.inputs[1:])
            and not self._seen(node.outputs[0]).varies
        )

    def _leak(self, step: Step, route: Route | None) -> str:
        operands = queries.operands(step.node)
        if route is None or self._is_padded(operands[len(route.labels) :]):
            return "uses a padded axis in a way that is not known to be harmless"
        mixed = {
            label
            for value, labels in zip(operands, route.labels, strict=False)
            for label in (labels[axis] for axis in self._seen(value).padded)
            if isinstance(label, str) or label in route.mixed
        }
        real = self._operand_spans(step, route, REAL)
        # A mask that is read the wrong way round hides the row itself. Padding then does no harm,
        # but nobody gives such rows.
        if mixed and any(
            v in self._data and s.low == s.high for v, s in zip(operands, real, strict=True)
        ):
            return "sees nothing of the row"
        for count in range(1, len(mixed) + 1):
            for labels in itertools.combinations(mixed, count):
                padded = self._operand_spans(step, route, labels)
                if route.neutral is None or not route.neutral(padded, real):
                    return "reads padded places that are not shown to be neutral"
        return ""

    def _span(self, step: Step, route: Route | None, region: observation.Region) -> Span:
        if route and route.beyond and region and region <= set(route.mixed):
            return route.beyond
        # The real places equal those of the row alone, so no padded place counts towards them.
        operands = self._operand_spans(step, route, region, reads_across=bool(region))
        span = route.span(*operands) if route else spans.FINITE
        return spans.fitted(span, operands, step.node.outputs[step.index].dtype, not region)

    def _operand_spans(
        self, step: Step, route: Route | None, padded: Collection[Label], reads_across: bool = False
    ) -> list[Span]:
        """Each operand's span where the axes with these labels are padded and the others are not.

        With `reads_across`, all places along mixed and reduced axes are included.
        """
        found = []
        for k, value in enumerate(queries.operands(step.node)):
            seen = self._seen(value)
            labels = route.labels[k] if route and k < len(route.labels) else ()
            own = {axis: labels[axis] for axis in seen.padded if labels}
            free = {
                axis
                for axis, label in own.items()
                if reads_across and route and (isinstance(label, str) or label in route.mixed)
            }
            fixed = frozenset(axis for axis, label in own.items() if label in padded) - free
            parts = [seen.spans.get(fixed | region, spans.ANY) for region in regions(free)]
            found.append(spans.hull(*parts))
        return found
