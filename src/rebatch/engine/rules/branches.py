"""`If`, with a shared condition or one for each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final, Literal

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import Builder
from rebatch.engine.call import Call
from rebatch.engine.driver import Context
from rebatch.engine.registry import rule
from rebatch.engine.values import STACKED, Batched, Layout, Shared, Value
from rebatch.graph.operators import USUALLY_TRUE

Branch = Callable[[Context], Sequence[Value]]
Placement = Layout | Literal["shared"]  # how a value enters or leaves a subgraph
SHARED: Final = "shared"


def placement_for(batched: bool, layout: Layout) -> Placement:
    return layout if batched else SHARED


def boundary_tensor(context: Context, value: Value, placement: Placement) -> ir.Value:
    if placement == SHARED:
        assert isinstance(value, Shared)
        return value.value
    return context.view(value, placement)


def result(call: Call, value: ir.Value, placement: Placement, index: int) -> Value:
    return (
        call.shared_result(value, index)
        if placement == SHARED
        else call.result(value, placement, index)
    )


def add_result(context: Context, value: Value, placement: Placement) -> None:
    """Return a value from the subgraph that `context` emits."""
    shape = value.shape if placement == SHARED else views.view_shape(value.shape, placement)
    context.builder.output(boundary_tensor(context, value, placement), value.dtype, shape)


@rule("If")
def if_(context: Context, call: Call) -> Sequence[Value]:
    then, otherwise = (call.attribute(name) for name in ("then_branch", "else_branch"))
    rows = [call.row(k) for k in range(len(call.node.outputs))]
    branches: list[Branch] = [lambda c: c.run(then), lambda c: c.run(otherwise)]
    if not call.is_batched(0):
        return _either(context, call, boundary_tensor(context, call[0], SHARED), branches)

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
    rows = [call.row(k) for k in range(len(call.node.outputs))]
    inner = [context.child(context.builder.subgraph()) for _ in branches]
    results = [branch(own) for branch, own in zip(branches, inner, strict=True)]
    placements = [
        placement_for(
            any(isinstance(value, Batched) for value in pair), views.default_layout(row.shape)
        )
        for row, *pair in zip(rows, *results, strict=True)
    ]
    for branch, values in zip(inner, results, strict=True):
        for value, placement in zip(values, placements, strict=True):
            add_result(branch, value, placement)
    outputs = call.emit([condition], then_branch=inner[0].builder, else_branch=inner[1].builder)
    return [result(call, outputs[k], placement, k) for k, placement in enumerate(placements)]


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
    order = builder.concat(*taking)
    scatter = "ScatterElements" if builder.opset >= 11 else "Scatter"
    places = builder.op(scatter, order, order, builder.arange(builder.batch))
    results = []
    for row, *pair in zip(rows, *parts, strict=True):
        sorted_by_branch = _stacked(builder, row, _join(builder, pair, row))
        results.append(
            _stacked(builder, row, views.take_rows(builder, sorted_by_branch, STACKED, places))
        )
    return results


def _stacked(builder: Builder, row: Value, value: ir.Value) -> Batched:
    return Batched(row.shape, row.dtype, builder, STACKED, {STACKED: value})


def _has_rows(builder: Builder, numbers: ir.Value) -> ir.Value:
    return builder.op("Greater", builder.op("Size", numbers), 0)


def _context_for_rows(context: Context, numbers: ir.Value) -> Context:
    body = context.builder.subgraph()
    body.batch = body.op("Shape", numbers)
    return context.child(body, lambda x: views.some_rows(body, x, numbers))


def _on_rows(context: Context, numbers: ir.Value, branch: Branch) -> list[ir.Value]:
    """Run a branch on one row or more, in the graph that `context` emits."""
    inner = _context_for_rows(context, numbers)
    results = [inner.view(value, STACKED) for value in branch(inner)]
    context.builder.drafts += inner.builder.drafts
    return results


def _on_rows_if_any(
    context: Context, numbers: ir.Value, branch: Branch, rows: Sequence[Value]
) -> list[ir.Value]:
    """Run a branch on some rows. Many kernels fail on zero rows, so it is then skipped."""
    builder, inner = context.builder, _context_for_rows(context, numbers)
    body, skipped = inner.builder, builder.subgraph()
    for value, row in zip(branch(inner), rows, strict=True):
        body.output(inner.view(value, STACKED), row.type, views.view_shape(row.shape, STACKED))
        # Before opset 11 onnxruntime would assume a constant's shape for both branches.
        none = skipped.op("Shape", numbers)
        shape = skipped.concat(none, *(none if size is None else [size] for size in row.dims))
        skipped.output(skipped.op("Expand", skipped.zero(row.type), shape), row.type, None)
    branches = {"then_branch": body, "else_branch": skipped}
    return builder.node("If", [_has_rows(builder, numbers)], branches, len(rows)).outputs


def _join(builder: Builder, parts: Sequence[ir.Value], row: Value) -> ir.Value:
    if None not in row.dims:
        return builder.concat(*parts)
    # A skipped branch cannot know the open sizes, and gets them from the other one.
    shapes = [builder.cast(builder.sizes(part, 1), ir.DataType.DOUBLE) for part in parts]
    shape = builder.cast(builder.op("Max", *shapes), ir.DataType.INT64)
    target = builder.concat([0], shape)
    return builder.concat(*(builder.op("Reshape", part, target) for part in parts))
