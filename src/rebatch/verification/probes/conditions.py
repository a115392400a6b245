"""Find the conditions in a model that depend on a row's values, such as an If's or a Clip's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import content_operands

COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
# Exporters write the largest number of a type for a limit that is not there.
_NO_LIMIT = {"f": 1e30, "i": 2**31 - 1}


@dataclass(frozen=True)
class Condition:
    """One outcome of a node, which a row *meets* if at least one element has that outcome."""

    node: ir.Node
    side: Literal["true", "false", "lower", "upper"]
    tested: ir.Value  # a boolean, or the value that is limited
    limit: ir.Value | float | None = None

    @property
    def is_reported(self) -> bool:
        """The others are searched for too, but graphs have too many of them to list."""
        return self.node.op_type in ("If", "Where", "Clip")

    @property
    def outcome(self) -> str:
        if self.node.op_type == "If":
            return "then branch" if self.side == "true" else "else branch"
        return f"{self.side} side" if self.limit is None else f"{self.side} limit"


def find_conditions(model: ir.Model) -> list[Condition]:
    """List the conditions in graph order. Those that depend only on shapes are left out."""
    found = list(_in_graph(model.graph, set(model.graph.inputs)))
    selecting = {c.tested for c in found if c.node.op_type in ("If", "Where")}
    return [c for c in found if c.node.op_type not in COMPARISONS or c.tested not in selecting]


def _in_graph(graph: ir.Graph, varying: set[ir.Value]) -> Iterator[Condition]:
    """`varying` holds the values that depend on the inputs, and grows as the nodes are visited."""
    for node in graph:
        if not node.domain:
            yield from _of_node(node, varying)
        operands = node.inputs if node.op_type == "If" else content_operands(node)
        is_varying = not varying.isdisjoint(operands)
        if node.op_type in ("If", "Loop", "Scan") and not node.domain:
            for body in queries.subgraphs(node):
                varying.update(body.inputs if is_varying else ())
                yield from _in_graph(body, varying)
                is_varying = is_varying or not varying.isdisjoint(body.outputs)
        varying.update(node.outputs if is_varying else ())


def _of_node(node: ir.Node, varying: set[ir.Value]) -> Iterator[Condition]:
    op, first = node.op_type, queries.optional_input(node, 0)
    if first is None or varying.isdisjoint(node.inputs):
        return
    if op in COMPARISONS or (op in ("If", "Where") and first in varying):
        tested = node.outputs[0] if op in COMPARISONS else first
        yield Condition(node, "true", tested)
        yield Condition(node, "false", tested)
    elif op == "Clip":
        low = queries.optional_input(node, 1) or queries.attribute(node, "min")
        high = queries.optional_input(node, 2) or queries.attribute(node, "max")
        if _is_limit(low):
            yield Condition(node, "lower", first, low)
        if _is_limit(high):
            yield Condition(node, "upper", first, high)
    elif op in ("Max", "Min") and len(node.inputs) == 2:
        for value, limit in (node.inputs, node.inputs[::-1]):
            if value is not None and value in varying and _is_limit(limit):
                yield Condition(node, "lower" if op == "Max" else "upper", value, limit)


def _is_limit(limit: ir.Value | float | None) -> bool:
    if limit is None:
        return False
    known = queries.constant(limit) if isinstance(limit, ir.Value) else np.array(limit)
    if known is None:
        return True
    return bool((np.abs(known.astype(float)) < _NO_LIMIT.get(known.dtype.kind, np.inf)).any())
