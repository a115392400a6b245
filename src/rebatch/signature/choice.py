"""Choose the batch axis of each input and output, and say why."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from rebatch.errors import UsageError
from rebatch.graph import queries
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.shapes import Dims, Shape, ValueShapes
from rebatch.results import AxisChoice
from rebatch.settings import Axis
from rebatch.signature import traced
from rebatch.signature.axes import (
    batch_candidates,
    given_axis,
    integer_axes,
    is_batch_name,
    row_shape,
)
from rebatch.signature.trace import Trace

_NO_UNIT_AXIS = AxisChoice(axis="new", reason="it has no axis of size 1")


class _Evidence(NamedTuple):
    """What speaks for an axis. The order is that of importance, as the tuples are compared."""

    required: bool  # an operator has its batch there
    plausible: bool  # no operator has it elsewhere
    lines_up: bool  # it meets the batch axis of another input
    returned: bool  # it arrives at an output


def choose_inputs(
    model: ir.Model,
    declared: ValueShapes,
    given: Mapping[str, Axis],
    ruled_out: Collection[tuple[str, int]] = (),
) -> dict[ir.Value, AxisChoice]:
    """Choose each input's axis from its shape or, if that is ambiguous, from its consumers.

    `ruled_out` lists the inputs and axes that are known not to be the batch.
    """
    graph = model.graph
    chosen: dict[ir.Value, AxisChoice] = {}
    options: dict[ir.Value, list[int]] = {}
    for value in graph.inputs:
        shape, name = declared[value], value.name or ""
        passed_over = [axis for other, axis in ruled_out if other == name]
        if name in given:
            chosen[value] = given_axis(name, given[name], shape)
        elif not (found := batch_candidates(shape or [], passed_over)):
            chosen[value] = _NO_UNIT_AXIS
        elif found == [0] or (shape and is_batch_name(shape[found[0]])):
            chosen[value] = _choice_by_shape(shape or [], found[0])
        else:
            options[value] = found
    has_given_axis = any(isinstance(axis, int) for axis in given.values())
    in_doubt = not has_given_axis and traced.may_be_traced(graph, declared)
    if options or (in_doubt and any(choice.axis == 0 for choice in chosen.values())):
        rows = dict(declared) | {v: row_shape(declared[v], c.axis) for v, c in chosen.items()}
        batched = [value for value in graph.inputs if given.get(value.name or "") != "shared"]
        ShapeAnalysis(model.opset_imports).annotate_rows(graph, rows, batched, declared)
        chosen |= _by_consumers(graph, declared, options, chosen)
        axes = integer_axes(chosen)
        if in_doubt and axes and traced.units_are_no_batch(graph, declared, axes):
            chosen |= dict.fromkeys(axes, traced.NEW_AXIS)
    return {value: chosen[value] for value in graph.inputs}


def _choice_by_shape(shape: Shape, axis: int) -> AxisChoice:
    reason = "its only axis of size 1" if shape[axis] == 1 else "already declared as open"
    return AxisChoice(axis=axis, reason=reason)


def _by_consumers(
    graph: ir.Graph,
    declared: ValueShapes,
    options: Mapping[ir.Value, list[int]],
    chosen: Mapping[ir.Value, AxisChoice],
) -> dict[ir.Value, AxisChoice]:
    known = integer_axes(chosen).items()
    candidates = [*known, *((value, axis) for value, axes in options.items() for axis in axes)]
    trace = Trace(graph, candidates)
    bits = {candidate: 1 << k for k, candidate in enumerate(candidates)}
    settled = sum(bits[candidate] for candidate in known)
    open_batch = any((declared[value] or [])[axis] != 1 for value, axis in known)

    def evidence(value: ir.Value, axis: int) -> _Evidence:
        bit = bits[value, axis]
        return _Evidence(
            required=bool(trace.required & bit),
            plausible=not trace.contradicted & bit,
            lines_up=any(met & bit and met & settled for met in trace.aligned),
            returned=bool(trace.returned & bit),
        )

    def is_possible(value: ir.Value, axis: int) -> bool:
        """An open axis that is not the first needs evidence."""
        found, is_usual = evidence(value, axis), not axis or (declared[value] or [])[axis] == 1
        return is_usual or found.required or found.lines_up or (open_batch and found.plausible)

    def choose(value: ir.Value) -> AxisChoice:
        if not (possible := [axis for axis in options[value] if is_possible(value, axis)]):
            return _NO_UNIT_AXIS
        axis = max(possible, key=lambda axis: evidence(value, axis))
        if evidence(value, axis).required:
            return AxisChoice(axis=axis, reason="an operator has its batch there")
        if evidence(value, axis).lines_up:
            return AxisChoice(axis=axis, reason="it lines up with another input's batch axis")
        if len(options[value]) > 1:
            return AxisChoice(axis=axis, reason="the likeliest of several axes")
        if axis and trace.broadcast & bits[value, axis]:
            return AxisChoice(axis="new", reason="its axis of size 1 is broadcast")
        return _choice_by_shape(declared[value] or [], axis)

    result = {}
    # Inputs that a consumer fixes go first, so that the others can be matched with them.
    is_free = {v: not any(evidence(v, axis).required for axis in options[v]) for v in options}
    for value in sorted(options, key=is_free.__getitem__):
        result[value] = choose(value)
        if isinstance(axis := result[value].axis, int):
            settled |= bits[value, axis]
            open_batch |= (declared[value] or [])[axis] != 1
    return result


def choose_outputs(
    graph: ir.Graph,
    shapes: Mapping[ir.Value, Dims | None],
    declared: ValueShapes,
    given: Mapping[str, Axis],
    inputs: Mapping[ir.Value, AxisChoice],
    batched: set[ir.Value],
    states: Mapping[str, str],
) -> dict[ir.Value, AxisChoice]:
    """`shapes` has each output's row shape, and `batched` the outputs that differ between rows."""
    input_axes = integer_axes(inputs).items()
    trace = Trace(graph, input_axes)
    by_name = {value.name: value for value in inputs}
    has_shared_input = any(choice.axis == "shared" for choice in inputs.values())
    open_batch = any((declared[value] or [])[axis] != 1 for value, axis in input_axes)
    within_rows = _names_within_rows(declared, inputs)

    def is_batch_axis_of_state(value: ir.Value, state: ir.Value, axis: Axis) -> bool:
        """Whether the output has its batch on the same axis as the state that it feeds."""
        if isinstance(axis, str):
            return axis == "new"
        shape = shapes[value] or ()
        if len(shape) != len(declared[state] or ()) or axis >= len(shape):
            return False
        grows_there = trace.contradicted & trace.arrivals[state][axis]
        return not grows_there if shape[axis] is None else shape[axis] == 1

    def choose(value: ir.Value) -> AxisChoice:
        name, shape = value.name or "", shapes[value] or ()
        if not queries.is_tensor(value) and value in batched:
            return AxisChoice(axis=0, reason="it lists one item for each row")
        if value in inputs:
            return AxisChoice(axis=inputs[value].axis, reason="it is an input too")
        if name in given:
            if given[name] == "shared" and value in batched:
                raise UsageError(
                    f"The output {name!r} differs between rows, so it cannot be 'shared'."
                )
            return given_axis(name, given[name], shapes[value])
        if name in states:
            state = by_name[states[name]]
            if is_batch_axis_of_state(value, state, axis := inputs[state].axis):
                return AxisChoice(axis=axis, reason=f"it is the next state of {state.name!r}")
        if value not in batched and has_shared_input and value.const_value is None:
            return AxisChoice(axis="shared", reason="it depends on shared inputs only")
        if traced.has_no_batch_axis(value, inputs):
            return traced.NEW_AXIS
        units = {axis for axis, size in enumerate(shape) if size == 1}
        if arrivals := units.intersection(trace.arrivals.get(value, {})):
            return AxisChoice(axis=min(arrivals), reason="the inputs' batch axis ends up there")
        if open_batch and len(promised := declared[value] or []) == len(shape):
            taken = {k for k, size in enumerate(promised) if size in within_rows} - units
            for axis in batch_candidates(promised, taken):
                is_likely = not axis or is_batch_name(promised[axis])
                if axis in units or (shape[axis] is None and is_likely):
                    return _choice_by_shape(promised, axis)
        if 1 in shape:
            return AxisChoice(axis=shape.index(1), reason="its first axis of size 1")
        return _NO_UNIT_AXIS

    return {value: choose(value) for value in graph.outputs}


def _names_within_rows(declared: ValueShapes, inputs: Mapping[ir.Value, AxisChoice]) -> set[str]:
    """The names that the inputs give to sizes within a row, and never to their batch axes."""
    names = [
        (size, axis == choice.axis)
        for value, choice in inputs.items()
        for axis, size in enumerate(declared[value] or ())
        if isinstance(size, str)
    ]
    return {name for name, _ in names} - {name for name, is_batch in names if is_batch}
