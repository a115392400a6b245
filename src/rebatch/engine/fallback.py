"""The per-row loop that makes every operator correct, with or without a rule.

It is a `Loop`, because `Scan` would need the results' shapes, which custom operators do not give.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.groups import run_in_groups
from rebatch.engine.padding import Padded
from rebatch.engine.values import SHARED, STACKED, Batched, Shared, Value
from rebatch.engine.waiting import Declined
from rebatch.graph import queries
from rebatch.results import LoopedNode


def run_declined(context: Context, declined: Declined) -> None:
    """Emit the declined nodes for groups of rows where that helps, and for each row if not."""
    try:
        run_in_groups(context, declined)
    except Decline:
        run_row_by_row(context, declined, {})


def run_row_by_row(context: Context, declined: Declined, padded: Mapping[ir.Value, Padded]) -> None:
    """Emit the loop. The `padded` results are ragged, and so leave it in a sequence."""
    outer, waiting = context.builder, declined.waiting
    body, row = outer.open_loop()

    def one_row(value: Batched) -> Value:
        return Shared(value.shape, value.dtype, views.take_rows(body, value, STACKED, row))

    inner = context.child(body, one_row, single_row=True)
    inner.emit_declined(declined)

    def computed(original: ir.Value) -> ir.Value:
        return inner.view(inner.lookup(original), SHARED)

    results = [value for value in waiting if value.name != "" and value not in declined.aliases]
    stacked = [value for value in results if context.loop.is_stackable(value)]
    ragged = {v: pad.adjusted(body, computed(v)) for v, pad in padded.items() if v in waiting}
    empties = [outer.collect(body, value, waiting[v].type) for v, value in ragged.items()]
    for original in stacked:
        body.output(computed(original), waiting[original].dtype, waiting[original].shape)
    for value in ragged.values():
        body.output(body.op("Shape", value), ir.DataType.INT64, (None,))
    loop = outer.close_loop(body, empties)
    loop.loops = [
        LoopedNode(node=queries.label(node), operator=node.op_type, reason=reason)
        for node, reason in declined.nodes.items()
    ]
    outputs = loop.outputs[1:]  # the sequences, the stacked values, and the sequences' shapes
    for original, result in zip(stacked, outputs[len(ragged) :], strict=False):
        waiting[original].views[STACKED], result.name = result, original.name
    shapes = outputs[len(ragged) + len(stacked) :]
    for original, rows, shape in zip(ragged, outputs, shapes, strict=False):
        padded[original].stack(rows, shape)
