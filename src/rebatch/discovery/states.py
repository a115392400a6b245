"""Settle which outputs are states: those with evidence, that the original accepts when fed back."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.discovery.feeding import carry, window_axis, with_states
from rebatch.discovery.original import Original
from rebatch.errors import RebatchError, quoted
from rebatch.graph.prepare import feedable_inputs
from rebatch.graph.shapes import compatible, dims_of, without_names
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.settings import ConvertSettings
from rebatch.signature.frozen import frozen_sizes
from rebatch.signature.interface import Interface
from rebatch.signature.state_names import names_a_length, names_a_memory
from rebatch.signature.states import Evidence, find_states, given_states

_ROWS = 8  # a pair is dropped only if the original rejects it in all of these


@dataclass(frozen=True)
class States:
    """The evidence for each output that is a state, and notes on the inputs that stay inputs."""

    evidence: dict[str, Evidence] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def pairs(self) -> dict[str, str]:
        return {output: found.input for output, found in self.evidence.items()}


def settle_states(original: Path, model: ir.Model, settings: ConvertSettings) -> States:
    """The user's pairs or else those found. The original is run only if it seems to have any."""
    inputs = {value.name or "": value for value in feedable_inputs(model)}
    outputs = {value.name or "": value for value in model.graph.outputs}
    if settings.state:
        pairs = given_states(settings.state, inputs, outputs)
        return States({output: Evidence(name, "as given") for output, name in pairs.items()})

    def fits_as_declared(output: str, name: str) -> bool:
        after, before = dims_of(outputs[output]), dims_of(inputs[name])
        same_shape = after is None or before is None or compatible(after, before)
        return same_shape and outputs[output].dtype == inputs[name].dtype

    found = States(find_states(model, fits_as_declared))
    if found.evidence:
        with contextlib.suppress(RebatchError):  # without a run, the evidence stands
            found = _run(Original(original, Interface.of(model, found.pairs.values()), settings))
    later_inputs = list(Interface.of(model).inputs)[1:]
    unpaired = [
        (output, name)
        for output in outputs
        for name in later_inputs
        if output not in found.pairs and output not in inputs and name not in found.pairs.values()
        if dims_of(outputs[output]) is not None and not names_a_length(name)
        if dims_of(outputs[output]) == dims_of(inputs[name]) and fits_as_declared(output, name)
    ]
    return States(found.evidence, found.notes or _offer(unpaired, found))


def _run(original: Original) -> States:
    interface, given = original.interface, original.settings.axes
    if frozen_sizes(interface, given):  # it takes whole groups, and the user gives rows
        samples = original.whole_calls(interface, {}, _ROWS)
    else:
        axes = {name: choice.axis for name, choice in original.choose_axes(given).items()}
        samples = original.samples(original.sampler(axes), _ROWS)
    return observe_states(original.model, interface, original.session, samples)


def observe_states(
    model: ir.Model,
    interface: Interface,
    original: Session,
    samples: Sequence[tuple[Row, Row]],
    windows: bool = False,
) -> States:
    """Find the states from rows and the original's results for them, and feed each back once.

    With `windows`, a cache counts whose output has another length than its input. A rollout can
    trim such a cache, and the runner cannot.
    """
    row, result = samples[0]
    found = find_states(model, lambda o, name: fits(interface, row, result, o, name, windows))
    pairs = {output: evidence.input for output, evidence in found.items()}

    def accepts(outputs: Sequence[str]) -> bool:
        state = {output: pairs[output] for output in outputs}
        zeros = row | {name: np.zeros_like(row[name]) for name in state.values()}
        for first in (zeros, *(drawn for drawn, _ in samples[:_ROWS])):
            with contextlib.suppress(RunError):
                carried = carry(interface, state, first, original.run(first))
                original.run(with_states(interface, first, carried))
                return True
        return False

    if not pairs or accepts(list(pairs)):
        return States(found)
    # Caches that grow have to keep one length, so they can only be fed together.
    growing = [output for output, name in pairs.items() if result[output].shape != row[name].shape]
    groups = [growing, *([output] for output in pairs if output not in growing)]
    rejected = [output for group in groups if group and not accepts(group) for output in group]
    rejected = rejected or list(pairs)
    note = (
        f"The original fails when {quoted(rejected)} is fed back to it, so "
        f"{quoted(pairs[output] for output in rejected)} stays an input."
    )
    return States({output: found[output] for output in found if output not in rejected}, [note])


def fits(
    interface: Interface, row: Row, result: Row, output: str, name: str, window: bool = True
) -> bool:
    """Whether an input takes what an output held for this row, perhaps as a `window`."""
    if name not in row or result[output].dtype != row[name].dtype:
        return False
    spec = interface.inputs[name]
    if compatible(result[output].shape, without_names(spec.shape or list(row[name].shape))):
        return True
    is_cache = window and (names_a_memory(name) or names_a_memory(output))
    return is_cache and window_axis(spec, row[name], result[output]) is not None


def _offer(unpaired: Sequence[tuple[str, str]], found: States) -> list[str]:
    if not unpaired:
        return []
    names = list(dict.fromkeys(name for _, name in unpaired))
    note = (
        f"Nothing shows that an output feeds {quoted(names)} at the next step, so the caller has "
        f"to. If one does, name it, as in `--state {shlex.quote('='.join(unpaired[0]))}`."
    )
    if found.evidence:
        note += " Give the other states too, since the option replaces those found."
    return [note]
