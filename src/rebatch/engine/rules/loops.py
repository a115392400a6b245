"""`Loop` and `Scan`: batch the body, until the set of batched carried values stops growing.

An inner loop is emitted in each round of the outer one. It goes on from what its earlier rounds
found, as starting anew would double the work with each level.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import Builder
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import rule
from rebatch.engine.rules.branches import add_results, route
from rebatch.engine.rules.common import batch_in_front, reshape
from rebatch.engine.values import SHARED, STACKED, Batched, Placement, Shared, Value, shifted
from rebatch.graph import queries
from rebatch.graph.inference import scan_axis
from rebatch.graph.shapes import dims_of, shape_of

_BOOL, _INT64 = ir.DataType.BOOL, ir.DataType.INT64


def _body_input(body: Builder, original: ir.Value, placement: Placement) -> Value:
    if not queries.is_tensor(original):
        raise Decline("it carries a sequence")
    row = Value.of(original)
    tensor = body.input(row.dtype, views.view_shape(row.shape, placement))
    return row.placed(body, tensor, placement)


def _stacked_if_batched(values: Sequence[Value]) -> list[Placement]:
    return [STACKED if isinstance(value, Batched) else SHARED for value in values]


def _emit_body(
    context: Context,
    graph: ir.Graph,
    start: Sequence[Value],
    fixed: int,
    extra: Sequence[Placement] = (),
) -> tuple[Context, list[Placement], list[Value]]:
    """Emit a body whose inputs are `fixed` shared ones, the carried values, and `extra` ones."""
    originals, known = graph.inputs[fixed:], context.facts.batched_in_loops
    batched = [isinstance(v, Batched) or o in known for v, o in zip(start, originals, strict=False)]
    while True:
        inner = context.child(context.builder.subgraph())
        carried: list[Placement] = [
            views.default_layout(dims_of(original)) if is_batched else SHARED
            for original, is_batched in zip(originals, batched, strict=False)
        ]
        placements: list[Placement] = [SHARED] * fixed
        placements += [*carried, *extra]
        placed = zip(graph.inputs, placements, strict=True)
        body_inputs = [_body_input(inner.builder, *pair) for pair in placed]
        results = inner.run(graph, body_inputs)
        after = results[1:] if fixed else results  # a Loop's body returns its condition first
        grown = [was or isinstance(v, Batched) for was, v in zip(batched, after, strict=False)]
        if grown == batched:
            return inner, carried, results
        batched = grown
        known.update(itertools.compress(originals, batched))


@rule("Loop")
def loop(context: Context, call: Call) -> Sequence[Value]:
    builder, graph = context.builder, call.attribute("body")
    start = [call[k] for k in range(2, len(call.inputs))]
    condition, known = graph.inputs[1], context.facts.batched_in_loops
    if call.is_batched(0, 1) or condition in known:
        return _until_all_stop(context, call, start)
    inner, carried, (keep_going, *results) = _emit_body(context, graph, start, fixed=2)
    if isinstance(keep_going, Batched):
        known.add(condition)
        return _until_all_stop(context, call, start)
    scanned = _stacked_if_batched(results[len(start) :])
    add_results(inner, [keep_going, *results], [SHARED, *carried, *scanned])
    inputs = [context.view(*pair) for pair in zip(start, carried, strict=True)]
    outputs = call.emit([call.shared(0), call.shared(1), *inputs], body=inner.builder)
    finals = call.results(outputs, carried)
    for k, placement in enumerate(scanned, len(start)):
        if placement == SHARED:
            finals.append(call.shared_result(outputs[k], k))
        else:  # after no iteration the runtime returns 0 for every open size, the batch too
            target = builder.concat([0], builder.batch, builder.sizes(outputs[k], 2))
            whole = builder.op("Reshape", outputs[k], target)
            finals.append(batch_in_front(context, call, whole, 1, k))
    return finals


def _until_all_stop(context: Context, call: Call, start: Sequence[Value]) -> Sequence[Value]:
    """Batch a loop whose rows stop at different iterations. Only unfinished rows run the body."""
    graph, trips = call.attribute("body"), call.optional(0)
    if len(call.node.outputs) > len(start):
        raise Decline("it collects results, and its rows stop at different iterations")
    rows = [Value(dims_of(value), value.dtype) for value in graph.inputs[2:]]
    for carried, initial in zip(graph.inputs[2:], call.node.inputs[2:], strict=True):
        if shape_of(carried) is None or shape_of(carried) != shape_of(initial):
            raise Decline("a carried value may grow, and its rows stop at different iterations")

    def is_going(scope: Context, flag: Value, iteration: Value | int) -> Value:
        flag = reshape(scope, flag, [])
        if trips is None:
            return flag
        return scope.apply("And", flag, scope.apply("Less", iteration, reshape(scope, trips, [])))

    def any_row(scope: Context, flags: Value) -> ir.Value:
        found = scope.builder.op("NonZero", scope.view(flags, STACKED))
        return scope.builder.op("Greater", scope.builder.op("Size", found), 0)

    body = context.builder.subgraph()
    inner = context.child(body)
    iteration = Shared((), _INT64, body.input(_INT64, ()))
    body.input(_BOOL, ())
    one_flag = Value((), _BOOL)
    going = one_flag.batched(body, body.input(_BOOL, (None,)), STACKED)
    values = [_body_input(body, original, STACKED) for original in graph.inputs[2:]]

    def advance(scope: Context) -> Sequence[Value]:
        # The body may take these two as scalars or with the shape [1].
        number_rank, flag_rank = (len(dims_of(value) or ()) for value in graph.inputs[:2])
        number = reshape(scope, iteration, [1] * number_rank)
        running = reshape(scope, scope.constant(True, _BOOL), [1] * flag_rank)
        flag, *results = scope.run(graph, [number, running, *map(scope.import_value, values)])
        return [reshape(scope, flag, []), *results]

    def stay(scope: Context) -> Sequence[Value]:
        return [scope.constant(False, _BOOL), *map(scope.import_value, values)]

    flag, *results = route(inner, going, advance, stay, [one_flag, *rows], then_has_rows=True)
    still = is_going(inner, flag, inner.apply("Add", iteration, 1))
    body.output(any_row(inner, still), _BOOL, ())
    stacked = [STACKED] * (1 + len(start))
    add_results(inner, [still, *results], stacked)
    first = is_going(context, call.optional(1) or context.constant(True, _BOOL), 0)
    inputs = [None, any_row(context, first), *(context.view(v, STACKED) for v in (first, *start))]
    outputs = context.builder.node("Loop", inputs, {"body": body}, 1 + len(start)).outputs
    return call.results(outputs[1:], stacked)


@rule("Scan", since=9)
def scan(context: Context, call: Call) -> Sequence[Value]:
    operands = call.operands
    count = len(operands) - call.attribute("num_scan_inputs")
    start, sliced = operands[:count], _stacked_if_batched(operands[count:])
    inner, carried, results = _emit_body(context, call.attribute("body"), start, 0, sliced)
    scanned = _stacked_if_batched(results[count:])
    add_results(inner, results, [*carried, *scanned])
    inputs = [context.view(*pair) for pair in zip(operands, [*carried, *sliced], strict=True)]
    outputs = call.emit(
        inputs,
        body=inner.builder,
        scan_input_axes=_scan_axes(call, "input", sliced) or None,
        scan_output_axes=_scan_axes(call, "output", scanned) or None,
    )
    return call.results(outputs, [*carried, *scanned])


def _scan_axes(call: Call, side: str, placements: Sequence[Placement]) -> list[int]:
    given = [(scan_axis(call.node, side, k), place) for k, place in enumerate(placements)]
    return [axis if place == SHARED else shifted(axis, place) for axis, place in given]
