"""Estimate the time and memory of one row from the shapes in a graph.

The figures are rough. Unlike a timing they are the same on every machine and in every run.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import content_operands
from rebatch.graph.operators import RESHAPING
from rebatch.graph.shapes import Shape, Size, dims_of, fixed_shape_of, shape_of
from rebatch.runtime.dividing import Footprint

SLOW_SECONDS = 0.1  # a row that takes longer is run as seldom as a check allows
# The speed of a usual core.
_CALL_SECONDS, _NODE_SECONDS = 1e-5, 1e-6
_MULTIPLY_ADDS_PER_SECOND, _BYTES_PER_SECOND = 4e10, 2e10
# What takes as long as one result of a Fourier transform, by whether its length is a power of two.
_FOURIER_MULTIPLY_ADDS = {True: 600, False: 6000}
# What is assumed where the data decide a tensor's size or the number of a loop's turns.
_OPEN_SIZE, _OPEN_TURNS = 256, 16


class Cost(NamedTuple):
    seconds: float = _CALL_SECONDS
    peak_bytes: int = 0  # of the values that are in memory at one time, without the weights
    row_bytes: int = 0  # of the inputs and outputs


def row_cost(graph: ir.Graph) -> Cost:
    """`graph` must have its shapes inferred for the row."""
    ends = [*graph.inputs, *graph.outputs]
    nodes = [node for node in graph if any(value.const_value is None for value in node.outputs)]
    readers = Counter([*ends, *(value for node in nodes for value in queries.operands(node))])
    seconds, live = _CALL_SECONDS, sum(map(_bytes, graph.inputs))
    peak = live
    for node in nodes:
        bodies = [row_cost(body) for body in queries.subgraphs(node)]
        seconds += _seconds(node) + _turns(node) * max((b.seconds for b in bodies), default=0)
        live += sum(map(_bytes, node.outputs))
        peak = max(peak, live + max((body.peak_bytes for body in bodies), default=0))
        readers.subtract(operands := queries.operands(node))
        done = {*operands, *node.outputs}
        live -= sum(_bytes(v) for v in done if not readers[v] and _is_computed_in(graph, v))
    return Cost(seconds, peak, sum(map(_bytes, ends)))


def most_row_cost(graph: ir.Graph) -> Cost:
    """Like `row_cost`, but a size that the data decide is as large as what it is taken from.

    After a mask has trimmed a sequence, say, all pairs of its items then still count.
    """
    values = [value for node in queries.nested(graph) for value in node.outputs]
    inferred = {value: value.shape for value in values if value.const_value is None}
    named: dict[Size, int] = {}
    try:
        for node in queries.nested(graph):
            for value in node.outputs:
                if queries.is_tensor(value) and fixed_shape_of(value) is None:
                    value.shape = ir.Shape(_largest_sizes(node, shape_of(value), named))
        return row_cost(graph)
    finally:
        for value, shape in inferred.items():
            value.shape = shape


def _largest_sizes(node: ir.Node, shape: Shape | None, named: dict[Size, int]) -> list[int]:
    """`named` keeps the guess for each open size, and the node's operands have theirs."""
    data = [value for value in node.inputs if value is not None and value.const_value is None]
    sources = [list(_sizes(value)) for value in data] or [[_OPEN_SIZE]]
    if shape is None:
        return max(sources, key=math.prod)
    sizes = [size if isinstance(size, int) else named.get(size, 0) for size in shape]
    new = [k for k, size in enumerate(shape) if not isinstance(size, int) and size not in named]
    for k in new:
        aligned = [source[k - len(shape)] for source in sources if len(source) >= len(shape) - k]
        if node.op_type in RESHAPING:
            known = math.prod(size for j, size in enumerate(sizes) if j not in new)
            sizes[k] = math.ceil((math.prod(sources[0]) / max(known, 1)) ** (1 / len(new)))
        elif node.op_type == "NonZero":
            sizes[k] = math.prod(sources[0])
        elif node.op_type in ("NonMaxSuppression", "Range") or not aligned:
            sizes[k] = _OPEN_SIZE
        else:
            sizes[k] = sum(aligned) if node.op_type == "Concat" else max(aligned)
    named.update({shape[k]: sizes[k] for k in new if shape[k] is not None})
    return sizes


def divided_cost(graph: ir.Graph, rows: Collection[ir.Value]) -> Footprint:
    """Tell the work on one row, whose inputs are `rows`, from the work that every call repeats.

    `graph` is a batched one, and must have its shapes inferred for a batch of one.
    """
    own, common = set(rows), set[ir.Value]()
    row_seconds, call_seconds = 0.0, _CALL_SECONDS
    for node in queries.nested(graph):
        call_seconds += _NODE_SECONDS
        if all(value.const_value is not None for value in node.outputs):
            continue
        if None in map(fixed_shape_of, node.outputs):  # a guess that is too high makes tiles tiny
            own.update(node.outputs)
            continue
        seconds = _multiply_adds(node) / _MULTIPLY_ADDS_PER_SECOND
        seconds += sum(map(_bytes, node.outputs)) / _BYTES_PER_SECOND
        operands = queries.operands(node)
        if node.graph is graph and own.isdisjoint(operands):
            call_seconds += seconds
            continue
        own.update(node.outputs)
        row_seconds += seconds
        if not node.op_type.startswith("Gather"):
            common.update(value for value in operands if value not in own)
    call_seconds += sum(map(_bytes, common)) / _BYTES_PER_SECOND
    sizes = (_bytes(value) for value in own if fixed_shape_of(value))
    return Footprint(row_seconds, call_seconds, max(sizes, default=0))


def _is_computed_in(graph: ir.Graph, value: ir.Value) -> bool:
    return value.const_value is None and value.producer() is not None and value.graph is graph


def _sizes(value: ir.Value | None) -> Sequence[int]:
    """Of several sizes that the data decide, one is taken to be long."""
    dims = dims_of(value)
    sizes = [1 if size is None else size for size in dims or ()]
    if dims is None or None in dims:
        sizes.insert(0, _OPEN_SIZE)
    return sizes


def _elements(value: ir.Value | None) -> int:
    return 0 if value is None else math.prod(_sizes(value))


def _bytes(value: ir.Value) -> int:
    is_sized = value.dtype not in (None, ir.DataType.STRING, ir.DataType.UNDEFINED)
    return math.ceil(_elements(value) * (value.dtype.itemsize if value.dtype and is_sized else 4))


def _seconds(node: ir.Node) -> float:
    # A lookup reads no more of its table than it returns.
    read = [] if node.op_type.startswith("Gather") else content_operands(node)
    moved = sum(map(_bytes, (*read, *node.outputs)))
    products = _multiply_adds(node) / _MULTIPLY_ADDS_PER_SECOND
    return _NODE_SECONDS + products + moved / _BYTES_PER_SECOND


def _multiply_adds(node: ir.Node) -> int:
    op, first = node.op_type, queries.optional_input(node, 0)
    if first is not None and op in ("STFT", "DFT"):
        return _elements(node.outputs[0]) * _FOURIER_MULTIPLY_ADDS[_has_fast_transform(node)]
    if first is None or len(node.inputs) < 2:
        return 0
    weights = max(node.inputs[1:], key=_elements)
    results, sizes = _elements(node.outputs[0]), _sizes(first) or [1]
    if "Conv" in op:
        places = _elements(first) if "Transpose" in op else results
        return places * math.prod(_sizes(weights)[1:])
    if op.endswith(("LSTM", "GRU", "RNN")):
        return math.prod(sizes[:-1]) * sum(map(_elements, node.inputs[1:3]))
    if "MatMul" in op or "Gemm" in op:
        return results * sizes[-1]
    return results * max(sizes) if "Attention" in op or op == "Einsum" else 0


def _has_fast_transform(node: ir.Node) -> bool:
    """Whether the number of frequencies is that of a length which is a power of two."""
    bins = (dims_of(node.outputs[0]) or (None, None))[-2] or 1
    return 1 in (bins.bit_count(), (bins - 1).bit_count())


def _turns(node: ir.Node) -> int:
    if node.op_type == "Scan":
        return (_sizes(node.inputs[-1]) or [1])[0]
    if node.op_type != "Loop":
        return 1
    count = queries.constant(node.inputs[0])
    # A loop that its condition ends often has a huge count.
    return int(count.item()) if count is not None and 0 < count.item() < 1e4 else _OPEN_TURNS
