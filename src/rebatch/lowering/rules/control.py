"""Branches and loops, which run in Python. A condition that depends on the data has to be read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rebatch.graph import queries
from rebatch.graph.shapes import dims_of
from rebatch.lowering import tensors
from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.registry import planned

Body = Callable[..., list[Any]]
Empty = list[Any]  # the type's number and the shape of one turn's scan output


@planned("If", types=tensors.TYPES)
def plan_if(call: Call) -> Code:
    if (taken := queries.taken_branch(call.node)) is not None:
        only = call.scope.function(taken)
        return call.invoke(branch, True, only, only)
    branches = (call.scope.function(call.attribute(f"{side}_branch")) for side in ("then", "else"))
    return call.invoke(branch, call.number(0), *branches)


def branch(condition: Any, then: Body, otherwise: Body) -> tuple[Any, ...]:
    tensors.refuse_traced(condition, "a branch")
    return tuple(then() if condition else otherwise())


@planned("Loop", types=tensors.TYPES)
def plan_loop(call: Call) -> Code:
    body, carried = call.attribute("body"), len(call.node.inputs) - 2
    function = call.scope.function(body, on_host=2, flag=True)
    values = [call.tensor(index) for index in range(2, 2 + carried)]
    empties = _empties(body.outputs[1 + carried :])
    return call.invoke(loop, function, call.number(0), call.number(1), values, empties, call.like)


def loop(
    body: Body, count: Any, condition: Any, carried: list[Any], empties: list[Empty], like: Tensor
) -> tuple[Any, ...]:
    """onnxruntime heeds the body's condition even where the node has none to start with."""
    tensors.refuse_traced(count, "a loop's length")
    tensors.refuse_traced(condition, "a loop's start")
    turn, goes_on, size = 0, [True if condition is None else condition], len(carried)
    turns = []
    while goes_on[0] and (count is None or turn < count):
        goes_on, *results = body([turn], goes_on, *carried)
        tensors.refuse_traced(goes_on[0], "a loop's end")
        carried, turn = results[:size], turn + 1
        turns.append(results[size:])
    return (*carried, *[_stacked(turns, k, empty, 0, like) for k, empty in enumerate(empties)])


@planned("Scan", types=tensors.TYPES)
def plan_scan(call: Call) -> Code:
    if call.opset < 9:  # it had a batch axis of its own
        raise Unsupported
    body, scanned = call.attribute("body"), call.attribute("num_scan_inputs")
    values = [call.tensor(index) for index in range(len(call.node.inputs))]
    empties = _empties(body.outputs[len(values) - scanned :])
    sides = [
        list(call.attribute(f"scan_{side}_{setting}", [0] * count))
        for side, count in (("input", scanned), ("output", len(empties)))
        for setting in ("axes", "directions")
    ]
    return call.invoke(scan, call.scope.function(body), values, *sides, empties, call.like)


def scan(
    body: Body,
    values: list[Tensor],
    axes: list[int],
    backwards: list[int],
    output_axes: list[int],
    output_backwards: list[int],
    empties: list[Empty],
    like: Tensor,
) -> tuple[Any, ...]:
    size = len(values) - len(axes)
    carried, turns = values[:size], []
    parts = [
        x.unbind(axis)[:: -1 if back else 1]
        for x, axis, back in zip(values[size:], axes, backwards, strict=True)
    ]
    for items in zip(*parts, strict=True):
        results = body(*carried, *items)
        carried = results[:size]
        turns.append(results[size:])
    stacked = [
        _stacked(turns[:: -1 if output_backwards[k] else 1], k, empty, output_axes[k], like)
        for k, empty in enumerate(empties)
    ]
    return (*carried, *stacked)


def _empties(outputs: Any) -> list[Empty]:
    return [[int(v.dtype or 1), [size or 0 for size in dims_of(v) or ()]] for v in outputs]


def _stacked(turns: list[list[Tensor]], k: int, empty: Empty, axis: int, like: Tensor) -> Tensor:
    if turns:
        return torch.stack([results[k] for results in turns], axis)
    return like.new_zeros([0, *empty[1]], dtype=tensors.torch_type(empty[0], like)).movedim(0, axis)
