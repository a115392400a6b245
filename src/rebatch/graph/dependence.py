"""Which values depend on the content of which others.

A value that reads only another's shape does not depend on its content.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.operators import SHAPE_READING


def content_operands(node: ir.Node) -> list[ir.Value]:
    """The values whose elements a node reads, through its subgraphs too."""
    return [] if node.op_type in SHAPE_READING and not node.domain else queries.operands(node)


def dependents(
    graph: ir.Graph,
    sources: Iterable[ir.Value] = (),
    is_source: Callable[[ir.Node], bool] = lambda _: False,
) -> list[ir.Value]:
    """The results that depend on `sources`, or on a node that `is_source`, in graph order."""
    reached = set(sources)
    found: list[ir.Value] = []
    for node in graph:
        if is_source(node) or not reached.isdisjoint(content_operands(node)):
            reached.update(node.outputs)
            found += node.outputs
    return found


def ancestors(
    nodes: Iterable[ir.Node | None],
    operands: Callable[[ir.Node], Iterable[ir.Value]] = content_operands,
) -> set[ir.Node]:
    """These nodes, and all that are reached from them by going back along `operands`."""
    pending, found = list(nodes), set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += (value.producer() for value in operands(node))
    return found


def depends_on(values: Iterable[ir.Value], sources: Container[ir.Value]) -> bool:
    """Whether one of `values` depends on one of `sources`. This visits their ancestors only."""
    pending = list(values)
    seen = set(pending)
    while pending:
        value = pending.pop()
        if value in sources:
            return True
        if (node := value.producer()) is not None and value.const_value is None:
            unseen = set(content_operands(node)) - seen
            pending += unseen
            seen |= unseen
    return False
