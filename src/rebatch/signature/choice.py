"""Choose the batch axis of each input and output, and say why."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir

from rebatch.errors import UsageError
from rebatch.graph import queries
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.shapes import Dims, Shape
from rebatch.results import AxisChoice
from rebatch.settings import Axis
from rebatch.signature import traced
from rebatch.signature.axes import batch_candidates, given_axis, is_batch_name, row_shape
from rebatch.signature.trace import Trace


def choose_inputs(
    model: ir.Model,
    declared: Mapping[ir.Value, Shape | None],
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
            chosen[value] = AxisChoice(axis="new", reason="it has no axis of size 1")
        elif found == [0] or (shape and is_batch_name(shape[found[0]])):
            chosen[value] = _choice_by_shape(shape or [], found[0])
        else:
            options[value] = found
    in_doubt = not any(isinstance(axis, int) for axis in given.values()) and traced.may_be_traced(
        graph, declared
    )
    if options or (in_doubt and any(choice.axis == 0 for choice in chosen.values())):
        rows = dict(declared) | {v: row_shape(declared[v], c.axis) for v, c in chosen.items()}
        batched = [value for value in graph.inputs if given.get(value.name or "") != "shared"]
        ShapeAnalysis(model.opset_imports).annotate_rows(graph, rows, batched, declared)
        chosen |= _by_consumers(graph, declared, options, chosen)
        axes = {value: c.axis for value, c in chosen.items() if isinstance(c.axis, int)}
        if in_doubt and axes and traced.units_are_no_batch(graph, declared, axes):
            chosen |= dict.fromkeys(axes, traced.NEW_AXIS)
    return {value: chosen[value] for value in graph.inputs}


def _choice_by_shape(shape: Shape, axis: int) -> AxisChoice:
    reason = "its only axis of size 1" if shape[axis] == 1 else "already declared as open"
    return AxisChoice(axis=axis, reason=reason)


def _by_consumers(
    graph: ir.Graph,
    declared: Mapping[ir.Value, Shape | None],
    options: Mapping[ir.Value, list[int]],
    chosen: Mapping[ir.Value, AxisChoice],
) -> dict[ir.Value, AxisChoice]:
    known = [(value, c.axis) for value, c in chosen.items() if isinstance(c.axis, int)]
    candidates = [*known, *((value, axis) for value, axes in options.items() for axis in axes)]
    trace = Trace(graph, candidates)
    bits = {candidate: 1 << k for k, candidate in enumerate(candidates)}
    settled = sum(bits[candidate] for candidate in known)
    open_batch = any((declared[value] or [])[axis] != 1 for value, axis in known)

    def evidence(value: ir.Value, axis: int) -> tuple[bool, bool, bool, bool]:
        bit = bits[value, axis]
        lines_up = any(met & bit and met & settled for met in trace.aligned)
        return (
            bool(trace.required & bit),
            not trace.contradicted & bit,
            lines_up,
            bool(trace.returned & bit),
        )

    def is_possible(value: ir.Value, axis: int) -> bool:
        """An open axis that is not the first needs evidence."""
        required, plausible, lines_up, _ = evidence(value, axis)
        is_usual = not axis or (declared[value] or [])[axis] == 1
        return is_usual or required or lines_up or (open_batch and plausible)

    result = {}
    # Inputs that a consumer fixes go first, so that the others can be matched with them.
    for value in sorted(
        options, key=lambda v: not any(trace.required & bits[v, a] for a in options[v])
    ):
        shape = declared[value] or []
        possible = [axis for axis in options[value] if is_possible(value, axis)]
        if not possible:
            result[value] = AxisChoice(axis="new", reason="it has no axis of size 1")
            continue
        axis = max(possible, key=lambda axis: evidence(value, axis))
        required, _, lines_up, _ = evidence(value, axis)
        if required or lines_up:
            reason = (
                "an operator has its batch there"
                if required
                else "it lines up with another input's batch axis"
            )
            result[value] = AxisChoice(axis=axis, reason=reason)
        elif axis and len(options[value]) == 1 and trace.broadcast & bits[value, axis]:
            result[value] = AxisChoice(axis="new", reason="its axis of size 1 is broadcast")
        elif len(options[value]) == 1:
            result[value] = _choice_by_shape(shape, axis)
        else:
            result[value] = AxisChoice(axis=axis, reason="the likeliest of several axes")
        if result[value].axis == axis:
            settled |= bits[value, axis]
            open_batch |= shape[axis] != 1
    return result


def choose_outputs(
    graph: ir.Graph,
    shapes: Mapping[ir.Value, Dims | None],
    declared: Mapping[ir.Value, Shape | None],
    given: Mapping[str, Axis],
    inputs: Mapping[ir.Value, AxisChoice],
    batched: set[ir.Value],
    states: Mapping[str, str],
) -> dict[ir.Value, AxisChoice]:
    """`shapes` has each output's row shape, and `batched` the outputs that differ between rows."""
    trace = Trace(graph, [(v, c.axis) for v, c in inputs.items() if isinstance(c.axis, int)])
    by_name = {value.name: value for value in inputs}
    has_shared_input = any(choice.axis == "shared" for choice in inputs.values())
    open_batch = any(
        isinstance(c.axis, int) and (declared[v] or [])[c.axis] != 1 for v, c in inputs.items()
    )

    within_rows = _names_within_rows(declared, inputs)

    def is_batch_axis_of_state(value: ir.Value, state: ir.Value, axis: int) -> bool:
        """Whether the output has its batch on the same axis as the state that it feeds."""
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
            axis = inputs[state].axis
            if axis == "new" or (
                isinstance(axis, int) and is_batch_axis_of_state(value, state, axis)
            ):
                return AxisChoice(axis=axis, reason=f"it is the next state of {state.name!r}")
        if value not in batched and has_shared_input and value.const_value is None:
            return AxisChoice(axis="shared", reason="it depends on shared inputs only")
        if traced.has_no_batch_axis(value, inputs):
            return traced.NEW_AXIS
        arrivals = [k for k in sorted(trace.arrivals.get(value, {})) if k < len(shape)]
        if arrivals := [k for k in arrivals if shape[k] == 1]:
            return AxisChoice(axis=arrivals[0], reason="the inputs' batch axis ends up there")
        promised = declared[value] or []
        taken = [
            k for k, size in enumerate(promised) if size in within_rows and shape[k : k + 1] != (1,)
        ]
        for axis in (
            batch_candidates(promised, taken) if open_batch and len(promised) == len(shape) else ()
        ):
            if shape[axis] == 1 or (
                shape[axis] is None and (not axis or is_batch_name(promised[axis]))
            ):
                return _choice_by_shape(promised, axis)
        if 1 in shape:
            return AxisChoice(axis=shape.index(1), reason="its first axis of size 1")
        return AxisChoice(axis="new", reason="it has no axis of size 1")

    return {value: choose(value) for value in graph.outputs}


def _names_within_rows(
    declared: Mapping[ir.Value, Shape | None], inputs: Mapping[ir.Value, AxisChoice]
) -> set[str]:
    """The names that the inputs give to sizes within a row, and never to their batch axes."""
    names = [
        (size, axis == choice.axis)
        for value, choice in inputs.items()
        for axis, size in enumerate(declared[value] or ())
        if isinstance(size, str)
    ]
    return {name for name, _ in names} - {name for name, is_batch in names if is_batch}
