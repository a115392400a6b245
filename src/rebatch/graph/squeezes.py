"""Ranks that depend on the data: a Squeeze without axes also drops a ragged axis of length 1."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import reachable, sources_with_results
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import shape_of


@dataclass(frozen=True)
class UsualRank:
    """An output, for a row from which a Squeeze without axes drops no ragged axis."""

    rank: int
    ragged_axes: list[int]
    loses_them: bool  # whether the output lacks these axes for a row that is squeezed


def squeeze_behind(value: ir.Value, ragged: Container[ir.Value]) -> ir.Node | None:
    """The Squeeze without axes, of a ragged value, that leaves the rank of `value` unknown."""
    for source in reachable([value], lambda v: sources_with_results(v) if _is_unranked(v) else ()):
        node = source.producer() if _is_unranked(source) else None
        if node and queries.squeezes_every_unit_axis(node) and node.inputs[0] in ragged:
            return node
    return None


def _is_unranked(value: ir.Value) -> bool:
    return shape_of(value) is None


def usual_ranks(graph: ir.Graph, batched: Container[ir.Value]) -> dict[str, UsualRank]:
    """By name, for the outputs whose rank is known once the Squeeze's is."""
    usual, squeezed = (_annotated_copy(graph, drops) for drops in (False, True))
    per_row = [twin for v, twin in zip(graph.inputs, usual.inputs, strict=True) if v in batched]
    raggedness = Raggedness(per_row, [twin for twin in usual.inputs if twin not in per_row])
    raggedness.visit(usual)
    found = {}
    for value, twin in zip(usual.outputs, squeezed.outputs, strict=True):
        if (shape := shape_of(value)) is not None:
            axes, short = raggedness.ragged_axes(value), shape_of(twin)
            loses_them = bool(axes) and short is not None and len(short) == len(shape) - len(axes)
            found[value.name or ""] = UsualRank(len(shape), axes, loses_them)
    return found


def _annotated_copy(graph: ir.Graph, squeezes_open_axes: bool) -> ir.Graph:
    copy, analysis = graph.clone(), ShapeAnalysis(graph.opset_imports)
    analysis.squeezes_open_axes = squeezes_open_axes
    analysis.annotate_for(copy)
    return copy
