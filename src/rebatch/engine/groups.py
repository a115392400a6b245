"""Batch the rows that agree on a condition, where an `If` would otherwise run row by row.

The branches of an `If` may give results of different shapes, and those are then ragged. Among rows
that take the same branch they are not. So the nodes run once for each group of such rows, with the
condition as a shared value. If all rows agree, that is one call for the whole batch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import Builder, Draft
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.values import STACKED, Batched, Shared
from rebatch.engine.waiting import Declined
from rebatch.graph import queries
from rebatch.graph.ragged import Raggedness

_OPSET = 13  # from which a Loop can carry sequences
_MAX_CONDITIONS = 6  # each one can double the number of groups
_MAX_LEVELS = 2  # of groups within groups, since each nests the graph one level deeper


def run_in_groups(context: Context, declined: Declined) -> None:
    """Compute the results that wait for these nodes, or raise `Decline` if groups do not help."""
    nodes, waiting, aliases = list(declined.nodes), declined.waiting, declined.aliases
    ragged, level, builder = context.facts.ragged, context.facts.group_levels, context.builder
    branches = [
        node
        for node in nodes
        if queries.operator(node) == "If"
        and any(value in ragged for value in node.outputs)
        and (condition := queries.operands(node)[0]) not in waiting
        and isinstance(context.lookup(condition), Batched)
    ]
    conditions = list(dict.fromkeys(queries.operands(node)[0] for node in branches))
    if not conditions or level == _MAX_LEVELS or builder.opset < _OPSET:
        raise Decline("there is no condition to group the rows by")
    conditions = conditions[:_MAX_CONDITIONS]
    inside = set(queries.nested(nodes))
    results = [
        value
        for value in waiting
        if value not in aliases
        and (value.is_graph_output() or any(use.node not in inside for use in value.uses()))
    ]
    if any(value in ragged or waiting[value].type == ir.DataType.BFLOAT16 for value in results):
        raise Decline("a result cannot be joined")

    keys = _keys(context, conditions)
    distinct = builder.op("Unique", keys)
    body, group = builder.open_loop()
    members = body.op("Equal", keys, body.op("Gather", distinct, group))
    numbers = body.squeeze(body.op("NonZero", members), 0)
    in_group = _ragged_in_group(context, nodes, conditions, set(waiting) - set(aliases))
    inner = context.child_for_rows(body, numbers, ragged=in_group, group_levels=level + 1)
    first = body.op("Gather", numbers, 0)
    for condition in conditions:
        rows = context.lookup(condition)
        agreed = body.op("Gather", context.view(rows, STACKED), first)
        inner.bind([condition], [Shared(rows.shape, rows.dtype, agreed)])
    inner.emit_declined(declined)
    parts = [inner.view(inner.lookup(value), STACKED) for value in results]
    looped = {entry.node for draft in body.drafts for entry in draft.loops}
    if not (grouped := [name for name in map(queries.label, branches) if name not in looped]):
        raise Decline("the branches run row by row all the same")

    names = {value.name for value in results}
    for value in (value for draft in body.drafts for value in draft.outputs):
        if value.name in names:  # verification looks for these names in the outer graph
            value.name = None
    types = [ir.DataType.INT64, *(waiting[value].type for value in results)]
    empties = [builder.collect(body, *pair) for pair in zip([numbers, *parts], types, strict=True)]
    loop = builder.close_loop(body, empties, builder.op("Shape", distinct))
    loop.groups = grouped
    joined = _in_order(builder, loop, [waiting[value] for value in results])
    for original, tensor in zip(results, joined, strict=True):
        waiting[original].views[STACKED], tensor.name = tensor, original.name


def _keys(context: Context, conditions: Sequence[ir.Value]) -> ir.Value:
    """A number for each row, with one bit for each condition."""
    builder, bits = context.builder, []
    for place, condition in enumerate(conditions):
        flags = builder.op("Reshape", context.view(context.lookup(condition), STACKED), [-1])
        bits.append(builder.op("Mul", builder.cast(flags, ir.DataType.INT64), 1 << place))
    return functools.reduce(functools.partial(builder.op, "Add"), bits)


def _ragged_in_group(
    context: Context,
    nodes: Sequence[ir.Node],
    conditions: Sequence[ir.Value],
    computed: set[ir.Value],
) -> dict[ir.Value, ir.Node]:
    given = {value for node in nodes for value in queries.operands(node)} - computed
    batched = {value for value in given if isinstance(context.lookup(value), Batched)}
    batched -= set(conditions)
    raggedness = Raggedness(list(batched), list(given - batched), context.facts.analysis.windows)
    raggedness.visit(nodes)
    return {v: cause for v, cause in raggedness.causes.items() if v in context.facts.ragged}


def _in_order(builder: Builder, loop: Draft, rows: Sequence[Batched]) -> list[ir.Value]:
    """Join the groups' results in the order of the rows. An empty batch has no group to join."""
    some, none = builder.subgraph(), builder.subgraph()
    order, *parts = (some.op("ConcatFromSequence", part, axis=0) for part in loop.outputs[1:])
    places = some.places_in(order)
    for row, part in zip(rows, parts, strict=True):
        ordered = views.take_rows(some, row.batched(some, part, STACKED), STACKED, places)
        some.output(ordered, row.type, views.view_shape(row.shape, STACKED))
        shape = none.concat(none.batch, *([size or 0] for size in row.shape or ()))
        none.output(none.op("Expand", none.zero(row.type), shape), row.type, None)
    has_rows = builder.op("Greater", builder.batch, 0)
    branches = {"then_branch": some, "else_branch": none}
    return builder.node("If", [has_rows], branches, len(rows)).outputs
