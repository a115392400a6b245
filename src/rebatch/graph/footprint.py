"""What the runner needs to know of a batched file in order to divide its batches by itself."""

from __future__ import annotations

import functools
import logging
import math
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from rebatch import host
from rebatch.files import stamps
from rebatch.files.load import outline
from rebatch.files.tensors import stored_bytes
from rebatch.graph import queries
from rebatch.graph.cost import divided_cost
from rebatch.graph.custom import is_custom
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.operators import is_random
from rebatch.graph.prepare import prepare
from rebatch.graph.shapes import Dims, dims_of
from rebatch.runtime.dividing import Division, Footprint
from rebatch.runtime.shares import RowAxes

# Shares need a session beside the pool's, with its own copy of the weights.
_MOST_BYTES = 64 << 20
_OPEN_SIZE = 64
_log = logging.getLogger("rebatch")


def may_divide(model: ir.Model) -> bool:
    """Whether the runner may choose shares for a model that has a signature.

    Threads would take a seeded generator's numbers in another order at each run, and a custom
    operator may not bear being called by several.
    """
    return stored_bytes(model) <= _MOST_BYTES and not any(
        _needs_one_caller(node) and node.op_identifier() not in model.functions
        for node in queries.all_nodes(model)
    )


def _needs_one_caller(node: ir.Node) -> bool:
    if node.domain == "com.microsoft":
        return "Dropout" in node.op_type or node.op_type == "Sampling"
    return is_random(node) or is_custom(node)


def division(path: Path, axes: RowAxes, threads: int) -> Division | None:
    """None for a graph that cannot be analysed, which onnxruntime may still run."""
    footprint = _footprint(path, stamps.stamp(path), tuple(axes.inputs.items()))
    return Division(footprint, axes, threads, host.core_cache_bytes()) if footprint else None


@functools.lru_cache(64)
def _footprint(path: Path, _stamp: str, axes: tuple[tuple[str, int], ...]) -> Footprint | None:
    """Tuning and verification open one file many times."""
    model, inputs = outline(path), dict(axes)
    shapes: dict[ir.Value, Dims | None] = {}
    assumed = {}
    try:
        prepare(model)
        for value in model.graph.inputs:
            name, dims = value.name or "", dims_of(value)
            row = [1 if k == inputs.get(name) else size for k, size in enumerate(dims or ())]
            sizes = tuple(_OPEN_SIZE if size is None else size for size in row)
            shapes[value] = None if dims is None else sizes
            if None in row and name in inputs:
                assumed[name] = max(math.prod(sizes), 1)
        ShapeAnalysis(model.opset_imports).annotate_for(model.graph, shapes)
    except Exception:  # only speed is at stake
        _log.debug("%s runs without shares, since its shapes are unknown.", path, exc_info=True)
        return None
    rows = [value for value in model.graph.inputs if value.name in inputs]
    return replace(divided_cost(model.graph, rows), assumed=assumed)
