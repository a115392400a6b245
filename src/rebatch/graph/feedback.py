"""Find the outputs that the graph itself shows to be the next value of an input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import reachable
from rebatch.graph.operators import RESHAPING

Port = tuple[ir.Node, int]  # a node, and the place of a last state among its outputs

# For each operator with a memory: where it takes each first state, and where it returns the last.
_MEMORIES = {
    ("", "RNN"): {5: 1},
    ("", "GRU"): {5: 1},
    ("", "LSTM"): {5: 1, 6: 2},
    ("", "Attention"): {4: 1, 5: 2},
    ("com.microsoft", "DynamicQuantizeLSTM"): {5: 1, 6: 2},
    ("com.microsoft", "Attention"): {4: 1},
    ("com.microsoft", "MultiHeadAttention"): {6: 1, 7: 2},
    ("com.microsoft", "GroupQueryAttention"): {3: 1, 4: 2},
}
_MOVING = {*RESHAPING, "Cast", "Transpose", "Slice", "Split", "Gather", "Expand", "Concat"}


def through_memories(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each output and input that hold the last and the first states of the same operators."""
    first: dict[ir.Value, set[Port]] = {}
    for node in graph:
        for taken, returned in _MEMORIES.get((node.domain, node.op_type), {}).items():
            value = queries.optional_input(node, taken)
            if value is not None and len(sources := _moved_from(value)) == 1:
                first.setdefault(sources.pop(), set()).add((node, returned))
    for output in graph.outputs if first else ():
        last = {(value.producer(), value.index()) for value in _moved_from(output)}
        yield from ((output, value) for value in graph.inputs if first.get(value) == last)


def _moved_from(value: ir.Value) -> set[ir.Value]:
    """The values whose elements end up in this one without any arithmetic."""
    return {source for source in reachable([value], _moved_operands) if not _moved_operands(source)}


def _moved_operands(value: ir.Value) -> Sequence[ir.Value | None]:
    if (node := value.producer()) is None or queries.operator(node) not in _MOVING:
        return ()
    return node.inputs if node.op_type == "Concat" else node.inputs[:1]


def through_caches(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each output that is an input with new entries added, and perhaps the oldest dropped."""
    for output in graph.outputs:
        joined, after = _uncut(output)
        node = joined.producer()
        if node is None or queries.operator(node) != "Concat" or len(node.inputs) < 2:
            continue
        for place, others in ((0, node.inputs[1:]), (-1, node.inputs[:-1])):
            part = node.inputs[place]
            if part is None or all(map(_is_constant, others)):
                continue
            value, before = _uncut(part)
            starts = [queries.integers(cut, "starts", 1) for cut in (*before, *after)]
            if not value.is_graph_input() or None in starts:
                continue
            drops_front = any(any(start or ()) for start in starts)
            # An input that is cut at the end where the new entries go is only overwritten there.
            if (drops_front or not starts) if place == 0 else (starts and not drops_front):
                yield output, value


def is_extended(value: ir.Value) -> bool:
    """Whether the model adds new entries to all of this input, as it does to a key-value cache."""
    for node, place in value.uses():
        taken = _MEMORIES.get((node.domain, node.op_type), {})
        if node.op_type == "Concat" and place == 0 and len(node.inputs) > 1:
            return True
        if place in taken and "Attention" in node.op_type:
            return True
        is_moved = place == 0 and queries.operator(node) in _MOVING - {"Slice"}
        if is_moved and any(map(is_extended, node.outputs)):
            return True
    return False


def _uncut(value: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """The value that this one is a part of, and the Slice nodes between the two."""
    cuts = []
    while (node := value.producer()) and queries.operator(node) in ("Slice", "Identity"):
        cuts += [node] if node.op_type == "Slice" else []
        assert node.inputs[0] is not None
        value = node.inputs[0]
    return value, cuts


def _is_constant(value: ir.Value | None) -> bool:
    if value is not None and (node := value.producer()) is not None:
        return node.op_type in ("Constant", "ConstantOfShape")
    return value is None or not value.is_graph_input()


def passes_through(output: ir.Value, value: ir.Value) -> bool:
    """Whether the model computes with this input, and also returns it as it is.

    Fed back, it would keep its first value for ever, as the keys of an encoder would.
    """
    return _uncut(output) == (value, []) and len(value.consumers()) > 1
