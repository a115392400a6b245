"""Observe and override a discontinuity's input inside a Loop or Scan, for each *turn* on its own.

A turn is one run of the operator. Two more states are carried through the loops around it, both of
a constant shape, as Scan requires:

- The *trace* is a queue of float64 values, which holds every float type exactly. A turn appends its
  input's elements, sizes and rank, and as many of the oldest values drop out.
- The *bounds* say which part of the flat overrides belongs to each turn. A turn takes the first
  two, and drops one. An empty part leaves the input as it was computed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.verification.probes.discontinuities import Discontinuity

_FIRST_CAPACITY, _MAX_CAPACITY = 1 << 10, 1 << 24
_UNUSED = -1.0  # fills a new trace, and is no rank
_END = 2**62
_STATE_TYPES = ir.DataType.DOUBLE, ir.DataType.INT64  # of the trace and of the bounds


def run_traced(
    session: Session, feed: Row, traces: Sequence[LoopTrace], overrides: Mapping[str, Array]
) -> Row:
    """Run a traced model. The overrides and the traced inputs have the keys of their turns."""
    while True:
        for trace in traces:
            feed = feed | trace.controls(overrides)
        result = session.run(feed)
        seen = [(trace.site, trace.read(result.pop(trace.site.key))) for trace in traces]
        if all(turns is not None for _, turns in seen):
            return result | {
                site.at(turn).key: value
                for site, turns in seen
                for turn, value in enumerate(turns or ())
            }


class LoopTrace:
    def __init__(
        self,
        site: Discontinuity,
        main: ir.Graph,
        node: ir.Node,
        operand: int,
        can_override: bool,
    ) -> None:
        """Trace the input `operand` of `node`, which lies somewhere inside `main`, as `site`."""
        self.site, self._capacity = site, _FIRST_CAPACITY
        self._operand, self._can_override = operand, can_override
        parents = {g: parent for parent in queries.nested(main) for g in queries.subgraphs(parent)}
        around, graph = [], node.graph
        while graph in parents:
            around.append((parents[graph], graph))
            graph = parents[graph].graph
        self._editor = Editor(main, f"{site.key}.trace.")
        states = [self._editor.add_input(dtype, [None]) for dtype in _STATE_TYPES]
        self._given = self._editor.add_input(ir.DataType.DOUBLE, [None])
        self._input_names = [value.name or "" for value in (*states, self._given)]
        trace, _ = self._thread(around[::-1], node, states)
        self._editor.tap(trace).name = site.key

    def controls(self, overrides: Mapping[str, Array]) -> Row:
        """The model's inputs that start a trace, and override the input in the given turns."""
        turns = {t: a for key, a in overrides.items() if (t := self.site.turn_of(key)) is not None}
        parts = [np.ravel(turns.get(turn, ())) for turn in range(max(turns, default=0) + 2)]
        bounds = np.cumsum([0, *map(len, parts)], dtype=np.int64)
        arrays = np.full(self._capacity, _UNUSED), bounds, np.concatenate(parts, dtype=np.float64)
        return dict(zip(self._input_names, arrays, strict=True))

    def read(self, trace: Array) -> list[Array] | None:
        """The input at each turn, or None if the trace overflowed. The next one is then longer."""
        turns: list[Array] = []
        end = len(trace)
        while end > 0 and (rank := int(trace[end - 1])) < end:
            if rank == _UNUSED:
                return turns[::-1]
            stop = end - 1 - rank
            shape = [int(size) for size in trace[stop : end - 1]]
            if (end := stop - math.prod(shape)) >= 0:
                turns.append(trace[end:stop].astype(self.site.dtype.numpy()).reshape(shape))
        if self._capacity >= _MAX_CAPACITY:
            raise RunError(f"{queries.label(self.site.node)} takes too many values to follow.")
        self._capacity *= 2
        return None

    def _thread(
        self, around: Sequence[tuple[ir.Node, ir.Graph]], node: ir.Node, states: list[ir.Value]
    ) -> list[ir.Value]:
        """Pass `states` through the nodes `around`, outermost first, and return their results."""
        if not around:
            return self._record(node, *states)
        (parent, body), *inner = around
        if parent.op_type == "If":
            body.outputs.extend(self._thread(inner, node, states))
            (other,) = (branch for branch in queries.subgraphs(parent) if branch is not body)
            editor = self._editor.at_end(other)
            other.outputs.extend(_declared([editor.op("Identity", state) for state in states]))
            return self._insert_outputs(parent, len(parent.outputs))
        # The new states come first. In a Loop they follow the count and the condition.
        first_input, first_output = (2, 1) if parent.op_type == "Loop" else (0, 0)
        operands = [*parent.inputs, *[None] * (first_input - len(parent.inputs))]
        operands[first_input:first_input] = states
        parent.resize_inputs(len(operands))
        for k, operand in enumerate(operands):
            parent.replace_input_with(k, operand)
        carried = _declared([ir.Value(name=self._editor.new_name()) for _ in states])
        results = self._thread(inner, node, carried)
        for k in range(len(states)):
            body.inputs.insert(first_input + k, carried[k])
            body.outputs.insert(first_output + k, results[k])
        return self._insert_outputs(parent, 0)

    def _insert_outputs(self, node: ir.Node, position: int) -> list[ir.Value]:
        """Give a node two outputs for the states, moving those from `position` on back by two."""
        count = len(node.outputs)
        for _ in _STATE_TYPES:
            self._editor.add_result(node)
        for k in reversed(range(position, count)):
            self._editor.replace(node.outputs[k], node.outputs[k + 2])
        return _declared(node.outputs[position : position + 2])

    def _record(self, node: ir.Node, trace: ir.Value, bounds: ir.Value) -> list[ir.Value]:
        """Insert one turn's work before `node`, and return the states that it leaves."""
        editor, computed = self._editor.before(node), node.inputs[self._operand]
        part, joined = partial(editor.op, "Slice"), partial(editor.op, "Concat", axis=0)
        shape = editor.op("Shape", computed)
        flat = editor.op("Reshape", editor.cast(computed, ir.DataType.DOUBLE), [-1])
        sizes_and_rank = joined(shape, editor.op("Shape", shape))
        entry = joined(flat, editor.cast(sizes_and_rank, ir.DataType.DOUBLE))
        states = [
            part(joined(trace, entry), editor.op("Shape", entry), [_END]),
            joined(part(bounds, [1], [_END]), part(bounds, [-1], [_END])),
        ]
        if self._can_override:
            override = part(self._given, part(bounds, [0], [1]), part(bounds, [1], [2]))
            taken = part(joined(override, flat), [0], editor.op("Shape", flat))
            chosen = editor.cast(editor.op("Reshape", taken, shape), self.site.dtype)
            if (known := self.site.value.shape) is not None:
                chosen.dtype, chosen.shape = self.site.dtype, ir.Shape([None] * len(known))
            node.replace_input_with(self._operand, chosen)
        return _declared(states)


def _declared(states: Sequence[ir.Value]) -> list[ir.Value]:
    """Give the states a type and a rank, which the inputs and outputs of a body need."""
    for value, dtype in zip(states, _STATE_TYPES, strict=True):
        value.type, value.shape = ir.TensorType(dtype), ir.Shape([None])
    return list(states)
