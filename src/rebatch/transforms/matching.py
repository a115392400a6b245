"""Find the node behind a value, for the rewrites that match a pattern from its last node."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.graph import queries


def producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if node is not None and queries.operator(node) in operators else None


def has_one_use(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def exclusive_producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """As `producer`, if a single node needs the value."""
    return producer(value, *operators) if value is not None and has_one_use(value) else None
