"""Which values depend on the content of which others.

A value that reads only another's shape does not depend on its content.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import TypeVar

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.operators import SHAPE_READING

T = TypeVar("T")


def reachable(starts: Iterable[T | None], step: Callable[[T], Iterable[T | None]]) -> Iterator[T]:
    """Yield the `starts` and all that `step` leads to from them, each once, and never None."""
    pending, seen = list(starts), set()
    while pending:
        if (item := pending.pop()) is not None and item not in seen:
            seen.add(item)
            yield item
            pending += step(item)


def content_operands(node: ir.Node) -> list[ir.Value]:
    """The values whose elements a node reads, through its subgraphs too."""
    return [] if node.op_type in SHAPE_READING and not node.domain else queries.operands(node)


def content_sources(value: ir.Value) -> list[ir.Value]:
    """The values whose elements are read by the node that computes this one."""
    return content_operands(node) if (node := value.producer()) else []


def sources_with_results(value: ir.Value) -> list[ir.Value]:
    """All that the node which computes this value reads, and what its subgraphs return."""
    if (node := value.producer()) is None:
        return []
    results = (result for body in queries.subgraphs(node) for result in body.outputs)
    return [*queries.operands(node), *results]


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
    return set(reachable(nodes, lambda node: (value.producer() for value in operands(node))))


def depends_on(values: Iterable[ir.Value], sources: Container[ir.Value]) -> bool:
    """Whether one of `values` depends on one of `sources`. This visits their ancestors only."""
    reached = reachable(values, lambda v: content_sources(v) if v.const_value is None else ())
    return any(value in sources for value in reached)
