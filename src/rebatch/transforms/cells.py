"""Write a GRU or an LSTM that takes one step as one product for each gate.

onnxruntime's own kernels are made for long sequences. For one step they multiply the input and the
state apart, clear and copy buffers, and compute the gates a row at a time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.graph.operators import USUALLY_TRUE
from rebatch.graph.shapes import fixed_shape_of
from rebatch.runtime.arrays import Array

_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_GATES = {"GRU": 3, "LSTM": 4}
_STATES = {"GRU": (5,), "LSTM": (5, 6)}  # their places among the node's inputs
_LENGTHS, _PEEPHOLES = 4, 7
_LARGEST = 1e30


@dataclass(frozen=True)
class _Gate:
    """The matrices are [hidden, input] and [hidden, hidden], and each has a bias."""

    for_input: Array
    for_state: Array
    input_bias: Array
    state_bias: Array


def unpack_cells(model: ir.Model) -> bool:
    """Rewrite an annotated model, and return whether it had a cell that could be replaced."""
    start, changed = Editor(model.graph, "gates/"), False
    for node in list(model.graph):
        if not _is_plain_step(node) or (gates := _gates_of(node)) is None:
            continue
        editor, hidden = start.before(node), len(gates[0].for_state)
        states = _guarded(editor, node, gates)
        results = [editor.op("Reshape", states[0], [1, 1, -1, hidden])]
        results += [editor.op("Reshape", state, [1, -1, hidden]) for state in states]
        editor.replace_node(node, *results)
        changed = True
    return changed


def _guarded(editor: Editor, node: ir.Node, gates: list[_Gate]) -> list[ir.Value]:
    """The next states, each as [N, hidden].

    The runtime's kernels turn a NaN in a gate into a number, which no cheap operator does alike.
    So a row that holds NaN, infinity or values that may overflow still takes the original node.
    """
    hidden, places = len(gates[0].for_state), _STATES[node.op_type]
    # [1, N, C] -> [N, C]
    x = editor.op("Reshape", node.inputs[0], [-1, gates[0].for_input.shape[1]])
    states = [editor.op("Reshape", node.inputs[k], [-1, hidden]) for k in places]

    def by_gates(inner: Editor) -> list[ir.Value]:
        if node.op_type == "LSTM":
            return _lstm(inner, gates, x, *states)
        resets_late = bool(queries.attribute(node, "linear_before_reset", 0))
        return [_gru(inner, gates, x, states[0], resets_late)]

    def as_it_was(inner: Editor) -> list[ir.Value]:
        operands = list(node.inputs)
        for k, value in zip((0, *places), (x, *states), strict=True):
            operands[k] = inner.op("Unsqueeze", value, axes=[0])
        results = _more_results(inner, inner.like(node, *operands), len(places))
        return [inner.op("Squeeze", result, axes=[0]) for result in results]

    sums = (editor.op("ReduceSum", value, keepdims=0) for value in (x, *states))
    is_tame = editor.op("Less", editor.op("Abs", editor.op("Sum", *sums)), _LARGEST)
    branches: dict[str, Any] = {}
    for name, make in (("then_branch", by_gates), ("else_branch", as_it_was)):
        branches[name] = graph = ir.Graph([], [], nodes=[], name=editor.new_name())
        graph.outputs.extend(make(editor.at_end(graph)))
    first = editor.op("If", is_tame, **branches)
    if guard := first.producer():
        guard.metadata_props[USUALLY_TRUE] = "1"
    return [first, *_more_results(editor, first, len(places) - 1)]


def _more_results(editor: Editor, first: ir.Value, count: int) -> list[ir.Value]:
    node = first.producer()
    assert node is not None
    return [editor.add_result(node) for _ in range(count)]


def _is_plain_step(node: ir.Node) -> bool:
    """Whether a node takes one step from given states, with the usual equations, in float32.

    One step is the same forwards and in reverse.
    """
    if (usual := _ACTIVATIONS.get(queries.operator(node))) is None:
        return False
    x, lengths = node.inputs[0], queries.optional_input(node, _LENGTHS)
    shape = fixed_shape_of(x)
    return (
        x is not None
        and x.dtype == ir.DataType.FLOAT
        and shape is not None
        and shape[0] == 1
        and all(shape)
        and all(queries.optional_input(node, k) is not None for k in _STATES[node.op_type])
        and (lengths is None or queries.integers(node, "sequence_lens", _LENGTHS) == [1] * shape[1])
        and queries.optional_input(node, _PEEPHOLES) is None
        and queries.attribute(node, "direction") != "bidirectional"
        and [name.lower() for name in queries.attribute(node, "activations", usual)] == usual
        and "clip" not in node.attributes
        and not any(queries.attribute(node, name) for name in ("layout", "input_forget"))
    )


def _gates_of(node: ir.Node) -> list[_Gate] | None:
    """The gates in ONNX's order, or None unless all weights are stored."""
    w, r = map(queries.constant, node.inputs[1:3])
    if w is None or r is None:
        return None
    given = queries.optional_input(node, 3)
    bias = np.zeros((1, 2 * w.shape[1]), w.dtype) if given is None else queries.constant(given)
    if bias is None:
        return None
    parts = (np.split(array, _GATES[node.op_type]) for array in (w[0], r[0], *np.split(bias[0], 2)))
    return [_Gate(*arrays) for arrays in zip(*parts, strict=True)]


def _product(editor: Editor, x: ir.Value, weights: Array, bias: Array) -> ir.Value:
    return editor.op("Gemm", x, weights, bias, transB=1)


def _gate(editor: Editor, gate: _Gate, joined: ir.Value, activation: str = "Sigmoid") -> ir.Value:
    weights = np.hstack([gate.for_input, gate.for_state])
    bias = gate.input_bias + gate.state_bias
    return editor.op(activation, _product(editor, joined, weights, bias))


def _lstm(
    editor: Editor, gates: list[_Gate], x: ir.Value, h: ir.Value, c: ir.Value
) -> list[ir.Value]:
    joined = editor.op("Concat", x, h, axis=1)
    admit, emit, keep = (_gate(editor, gate, joined) for gate in gates[:3])
    candidate = _gate(editor, gates[3], joined, "Tanh")
    c = editor.op("Add", editor.op("Mul", keep, c), editor.op("Mul", admit, candidate))
    return [editor.op("Mul", emit, editor.op("Tanh", c)), c]


def _gru(
    editor: Editor, gates: list[_Gate], x: ir.Value, h: ir.Value, resets_late: bool
) -> ir.Value:
    joined, last = editor.op("Concat", x, h, axis=1), gates[2]
    keep, reset = (_gate(editor, gate, joined) for gate in gates[:2])
    if resets_late:
        recalled = editor.op("Mul", reset, _product(editor, h, last.for_state, last.state_bias))
        seen = _product(editor, x, last.for_input, last.input_bias)
        candidate = editor.op("Tanh", editor.op("Add", seen, recalled))
    else:
        joined = editor.op("Concat", x, editor.op("Mul", reset, h), axis=1)
        candidate = _gate(editor, last, joined, "Tanh")
    # (1 - keep) * candidate + keep * h, in one operator fewer
    return editor.op("Add", candidate, editor.op("Mul", keep, editor.op("Sub", h, candidate)))
