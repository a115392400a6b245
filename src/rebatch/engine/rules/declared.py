"""Operators that have no rule of their own, batched as the user's `operators` setting claims."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from rebatch.engine import registry
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context, Rule
from rebatch.engine.rules.common import batch_inputs, broadcast
from rebatch.engine.values import Batched
from rebatch.errors import suggestion
from rebatch.graph import queries
from rebatch.graph.custom import CustomOperators, is_custom, spellings
from rebatch.results import LoopedNode


def find_rule(custom: CustomOperators, domain: str, op_type: str, opset: int) -> Rule | None:
    own, claim = registry.find(domain, op_type, opset), custom.claim(domain, op_type)
    if own or claim is None:
        return own
    return functools.partial(on_axis, axis=claim) if isinstance(claim, int) else elementwise


def elementwise(context: Context, call: Call) -> list[Batched]:
    operands = {k: value for k, value in enumerate(call.inputs) if value is not None}
    tensors, layout = broadcast(context, list(operands.values()))
    inputs = dict(zip(operands, tensors, strict=True))
    # The kernel may not broadcast at all, so operands that have equal shapes in a row keep them so.
    for k, value in operands.items():
        if not isinstance(value, Batched) and value.shape == call.row().shape is not None:
            inputs[k] = context.view(value, layout)
    return call.emit_batched([inputs.get(k) for k in range(len(call.inputs))], layout)


def on_axis(context: Context, call: Call, axis: int) -> list[Batched]:
    """Each batched input and each output has its rows on `axis`. Shared inputs stay as they are."""
    positions = [k for k in range(len(call.inputs)) if call.is_batched(k)]
    for k in positions:
        if call[k].shape is not None and axis >= call[k].rank:
            raise Decline(f"`operators` gives it axis {axis}, which its input {k} lacks")
    if any(value.shape is not None and axis >= len(value.shape) for value in call.node.outputs):
        raise Decline(f"`operators` gives it axis {axis}, which one of its results lacks")
    return batch_inputs(context, call, positions, axis)


def notes(model: ir.Model, claimed: Iterable[str], looped: Sequence[LoopedNode]) -> list[str]:
    """Report the claims that have no effect, and the custom operators that could use one."""
    nodes = {(node.domain, node.op_type): node for node in queries.nested(model.graph)}
    without_rule = {k for k in nodes if not registry.find(*k, model.opset_imports.get(k[0], 1))}
    found, unclaimed = [], set(without_rule)
    for name in claimed:
        meant = {key for key in nodes if name in spellings(*key)}
        unclaimed -= meant
        if not meant:
            similar = suggestion(name, (name for key in nodes for name in spellings(*key)))
            found.append(f"`operators` names {name!r}, which this model does not use.{similar}")
        elif meant.isdisjoint(without_rule):
            found.append(f"`operators` names {name!r}, which has a rule and needs no claim.")
    in_loops = {entry.operator for entry in looped}
    for key, node in nodes.items():
        if key in unclaimed and is_custom(node) and node.op_type in in_loops:
            name = spellings(*key)[0]
            found.append(
                f"The custom operator {name} runs in a per-row loop. If it works on each element "
                f"alone, pass `--operator {shlex.quote(f'{name}=elementwise')}`, or list it under "
                "`operators` in the config. If it takes a batch, give that axis instead."
            )
    return found
