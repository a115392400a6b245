"""Settle a model's states and batch axes before it is converted, and word what was found."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from rebatch.discovery.fixed_batch import NotRows, find_slots
from rebatch.discovery.hidden_batch import find_hidden_slots
from rebatch.discovery.mixing import Finding, MixingProbe
from rebatch.discovery.states import States, settle_states
from rebatch.errors import prefixed
from rebatch.files.load import ModelFile
from rebatch.graph.shapes import Shape
from rebatch.results import AxisChoice, Conversion
from rebatch.settings import Axis, ConvertSettings
from rebatch.signature import doubts
from rebatch.signature.doubts import InputAxes
from rebatch.signature.frozen import Frozen
from rebatch.signature.interface import Interface

S = TypeVar("S", bound=ConvertSettings)


@dataclass(frozen=True)
class Settled:
    """The inputs' axes, if they differ from what the shapes suggest, and notes for the user."""

    interface: Interface  # the original's, with each state as an input
    inputs: dict[str, AxisChoice] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    frozen: Frozen | None = None  # the slots, if the original takes several rows at a time
    states: States = field(default_factory=States)

    def applied_to(self, settings: S) -> S:
        axes = {name: choice.axis for name, choice in self.inputs.items()}
        changes = {"axes": settings.axes | axes, "state": self.states.pairs}
        return settings.model_copy(update=changes)

    def explain(self, conversion: Conversion) -> None:
        """Add the reasons and notes to a conversion that was made with `applied_to`."""
        conversion.inputs |= self.inputs
        conversion.state_reasons = {o: found.reason for o, found in self.states.evidence.items()}
        conversion.notes += [*self.notes, *self.states.notes]


def settle_axes_and_states(source: ModelFile, settings: ConvertSettings) -> Settled:
    """Run the original if it seems to have states, if its declared shapes leave doubt, or if the
    user gave a frozen axis. `source.model` is not changed.
    """
    with prefixed(f"Cannot convert {source.path}."):
        states = settle_states(source.path, source.model, settings)
        interface = Interface.of(source.model, states.pairs.values())
        frozen = find_slots(source.path, interface, settings)
        frozen = frozen or _hidden_slots(source.path, interface, settings)
        if frozen is None and (probe := probe_if_in_doubt(source.path, interface, settings)):
            return replace(settle(probe, settings.axes), states=states)
        return Settled(interface, frozen=frozen, states=states)


def _hidden_slots(original: Path, interface: Interface, settings: ConvertSettings) -> Frozen | None:
    """The slots, if the batch axes are declared as open and yet take only one size."""
    probe = MixingProbe(original, interface, settings)
    shapes, given = probe.shapes, settings.axes
    if all(isinstance(size, int) for shape in shapes.values() for size in shape):
        return None
    axes = {name: choice.axis for name, choice in probe.original.choose_axes(given).items()}
    group = doubts.open_axes(shapes, axes)
    is_given = any(name in given for name in group)
    if not is_given and probe.has_rival_in_front(group):
        return None
    try:
        return find_hidden_slots(original, interface, settings, group, broadcast=is_given)
    except NotRows:
        if is_given or not doubts.doubtful_groups(shapes, axes):
            raise
        return None


def settle(probe: MixingProbe, given: Mapping[str, Axis]) -> Settled:
    """Choose the inputs' axes, passing over each one that the original shows not to be a batch."""
    shapes = probe.shapes
    ruled_out: dict[tuple[str, int], str] = {}
    while True:
        chosen = probe.original.choose_axes(given, ruled_out)
        axes = {name: choice.axis for name, choice in chosen.items()}
        groups = doubts.doubtful_groups(shapes, axes)
        is_settled = all(name in given for group in groups for name in group)
        findings = [
            (own, finding)
            for group, finding in ([] if is_settled else probe.findings(axes))
            if (own := {name: axis for name, axis in group.items() if name not in given})
        ]
        refuted = [(group, found) for group, found in findings if _loses(probe, group, found)]
        if not refuted:
            break
        for group, finding in refuted:
            for name, axis in [*doubts.namesakes(shapes, group), *group.items()]:
                ruled_out[name, axis] = f"the original {finding.value} axis {axis}"
        # The queries of cross-attention stay apart, but belong to a row as its keys do.
        mixed = [name for group, _ in refuted for name in group]
        for group, _ in findings:
            if doubts.unit_axes(shapes, [*mixed, *group]):
                for place in group.items():
                    ruled_out.setdefault(place, f"it is laid out like {mixed[0]!r}")
    notes = [note for group, finding in findings if (note := _note(probe, group, finding))]
    for (name, _), reason in ruled_out.items():
        if name not in given:
            chosen[name] = AxisChoice(axis=axes[name], reason=reason)
    return Settled(probe.interface, chosen if ruled_out else {}, notes)


def _loses(probe: MixingProbe, group: InputAxes, finding: Finding) -> bool:
    """Without evidence, an axis gives way to one of size 1, on which a batch cannot be wrong."""
    if finding is Finding.SILENT and all(1 in probe.shapes[name] for name in group):
        return not probe.original.trace(group).required
    return finding.rules_out or (finding.is_no_evidence and probe.has_rival_in_front(group))


def probe_if_in_doubt(
    original: Path, interface: Interface, settings: ConvertSettings
) -> MixingProbe | None:
    """A probe of the original, unless its declared shapes and the user's axes leave no doubt."""
    probe = MixingProbe(original, interface, settings)
    free = (shape for name, shape in probe.shapes.items() if name not in settings.axes)
    return probe if any(map(doubts.may_be_in_doubt, free)) else None


def _note(probe: MixingProbe, group: InputAxes, finding: Finding) -> str:
    """Say which flag settles an axis that is kept although another reading remains."""
    others = other_reading(probe.shapes, group)
    is_fixed = probe.original.trace(
        group
    ).required  # an operator such as a Conv has its batch there
    if finding.is_no_evidence:
        doubt = f"The original {finding.value} {places(group)}, which was taken as the batch."
    elif finding is Finding.SEPARATE and "new" not in others.values() and not is_fixed:
        doubt = f"The batch was taken to be {places(group)}, but an axis of size 1 would fit too."
    else:
        return ""
    return (
        f"{doubt} If that axis counts the parts of one row, such as tokens or points, pass "
        f"`{flags(others)}`. To confirm the choice, pass `{flags(group)}`."
    )


def other_reading(shapes: Mapping[str, Shape], group: InputAxes) -> dict[str, Axis]:
    """The batch axes that remain if those in `group` are part of a row."""
    return {name: shapes[name].index(1) if 1 in shapes[name] else "new" for name in group}


def places(group: InputAxes) -> str:
    return " and ".join(f"axis {axis} of {name!r}" for name, axis in group.items())


def flags(axes: Mapping[str, Axis]) -> str:
    return " ".join(f"--axis {shlex.quote(f'{name}={axis}')}" for name, axis in axes.items())
