"""`If`, with a shared condition or one for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import Builder
from rebatch.engine.call import Call
from rebatch.engine.driver import Context
from rebatch.engine.registry import rule
from rebatch.engine.values import SHARED, STACKED, Batched, Placement, Value
from rebatch.graph.operators import USUALLY_TRUE

Branch = Callable[[Context], Sequence[Value]]


def add_results(context: Context, values: Iterable[Value], placements: Iterable[Placement]) -> None:
    """Return values from the subgraph that `context` emits."""
    for value, placement in zip(values, placements, strict=True):
        shape = views.view_shape(value.shape, placement)
        context.builder.output(context.view(value, placement), value.dtype, shape)


@rule("If")
def if_(context: Context, call: Call) -> Sequence[Value]:
    then, otherwise = (call.attribute(name) for name in ("then_branch", "else_branch"))
    rows = [call.row(k) for k in range(len(call.node.outputs))]
    branches: list[Branch] = [lambda c: c.run(then), lambda c: c.run(otherwise)]
    if not call.is_batched(0):
        return _either(context, call, context.view(call[0], SHARED), branches)

    def routed(inner: Context) -> list[Batched]:
        return route(inner, call[0], branches[0], branches[1], rows)

    if USUALLY_TRUE not in call.node.metadata_props:
        return routed(context)
    builder = context.builder
    flags = builder.cast(context.view(call[0], STACKED), ir.DataType.FLOAT)
    all_rows = builder.cast(builder.op("ReduceMin", flags, keepdims=0), ir.DataType.BOOL)
    return _either(context, call, all_rows, [branches[0], routed])


def _either(
    context: Context, call: Call, condition: ir.Value, branches: Sequence[Branch]
) -> list[Value]:
    """All rows take the same one of two branches."""
    inner = [context.child(context.builder.subgraph()) for _ in branches]
    results = [branch(own) for branch, own in zip(branches, inner, strict=True)]
    placements: list[Placement] = [
        views.default_layout(call.row(k).shape)
        if any(isinstance(value, Batched) for value in pair)
        else SHARED
        for k, pair in enumerate(zip(*results, strict=True))
    ]
    for branch, values in zip(inner, results, strict=True):
        add_results(branch, values, placements)
    outputs = call.emit([condition], then_branch=inner[0].builder, else_branch=inner[1].builder)
    return call.results(outputs, placements)


def route(
    context: Context,
    condition: Value,
    then: Branch,
    otherwise: Branch,
    rows: Sequence[Value],
    then_has_rows: bool = False,
) -> list[Batched]:
    """Run each branch on the rows that take it, and put the results back in order.

    Running both on all rows and selecting would take the time of both, and would fail on a row that
    the condition keeps out of a branch. With `then_has_rows`, at least one row must take `then`,
    which saves a level of nesting.
    """
    builder = context.builder
    flags = builder.op("Reshape", context.view(condition, STACKED), [-1])
    taking = [
        builder.squeeze(builder.op("NonZero", mask), 0)
        for mask in (flags, builder.op("Not", flags))
    ]
    parts = [
        _on_rows(context, taking[0], then)
        if then_has_rows
        else _on_rows_if_any(context, taking[0], then, rows),
        _on_rows_if_any(context, taking[1], otherwise, rows),
    ]
    places, results = builder.places_in(builder.concat(*taking)), []
    for row, *pair in zip(rows, *parts, strict=True):
        by_branch = row.batched(builder, _join(builder, pair, row), STACKED)
        in_order = views.take_rows(builder, by_branch, STACKED, places)
        results.append(row.batched(builder, in_order, STACKED))
    return results


def _on_rows(context: Context, numbers: ir.Value, branch: Branch) -> list[ir.Value]:
    """Run a branch on one row or more, in the graph that `context` emits."""
    inner = context.child_for_rows(context.builder.subgraph(), numbers)
    results = [inner.view(value, STACKED) for value in branch(inner)]
    context.builder.drafts += inner.builder.drafts
    return results


def _on_rows_if_any(
    context: Context, numbers: ir.Value, branch: Branch, rows: Sequence[Value]
) -> list[ir.Value]:
    """Run a branch on some rows. Many kernels fail on zero rows, so it is then skipped."""
    builder = context.builder
    body, skipped = builder.subgraph(), builder.subgraph()
    inner = context.child_for_rows(body, numbers)
    for value, row in zip(branch(inner), rows, strict=True):
        body.output(inner.view(value, STACKED), row.type, views.view_shape(row.shape, STACKED))
        # Before opset 11 onnxruntime would assume a constant's shape for both branches.
        none = skipped.op("Shape", numbers)
        shape = skipped.concat(none, *(none if size is None else [size] for size in row.dims))
        skipped.output(skipped.op("Expand", skipped.zero(row.type), shape), row.type, None)
    branches = {"then_branch": body, "else_branch": skipped}
    has_rows = builder.op("Greater", builder.op("Size", numbers), 0)
    return builder.node("If", [has_rows], branches, len(rows)).outputs


def _join(builder: Builder, parts: Sequence[ir.Value], row: Value) -> ir.Value:
    if None not in row.dims:
        return builder.concat(*parts)
    # A skipped branch cannot know the open sizes, and gets them from the other one.
    shapes = [builder.cast(builder.sizes(part, 1), ir.DataType.DOUBLE) for part in parts]
    shape = builder.cast(builder.op("Max", *shapes), ir.DataType.INT64)
    target = builder.concat([0], shape)
    return builder.concat(*(builder.op("Reshape", part, target) for part in parts))
