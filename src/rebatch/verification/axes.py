"""Check and report the batch axes along which verification joined and split the rows."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from rebatch.discovery.mixing import MixingProbe
from rebatch.discovery.settling import flags, other_reading, places, probe_if_in_doubt, settle
from rebatch.errors import quoted
from rebatch.files.load import outline
from rebatch.results import Mismatch, Verification
from rebatch.sampling.pair import ModelPair
from rebatch.settings import Axis, VerifySettings
from rebatch.signature.axes import says_batch
from rebatch.signature.interface import Interface, names_its_batch
from rebatch.signature.unbatch import Unbatcher


def check(pair: ModelPair, result: Verification) -> ModelPair:
    """Fail `result` if the batch lies on an axis that the original treats as part of one row.

    Comparing rows cannot show this, because each row then has a single entry on that axis.
    The pair to go on with is returned. It differs if an input turns out to be shared.
    """
    if pair.one_row:
        return pair
    shared: dict[str, Axis] = {}
    probe = MixingProbe(pair.original, pair.interface, pair.settings)
    for group, finding in probe.findings(pair.axes):
        found = f"original {finding.value} {places(group)}"
        is_given = all(_is_given(pair, name, axis) for name, axis in group.items())
        others = flags(other_reading(probe.shapes, group))
        if finding.rules_out and is_given:
            result.notes.append(
                f"The {found}. You gave that axis as the batch, so each entry is a row of its own, "
                "and a batch differs from one call of the original on the same array."
            )
        elif finding.rules_out and all(_lacks_the_batch(pair, name) for name in group):
            shared |= dict.fromkeys(group, "shared")
            result.notes.append(
                f"{pair.batched.name} has no batch axis in {quoted(group)}, so all rows share one "
                f"value there: the {found}."
            )
        elif finding.rules_out:
            result.mismatch = Mismatch(
                cause=f"{pair.batched.name} has its batch on the wrong axis: the {found}. Convert "
                f"it again, or choose the axis with `{others}`. If each entry there is meant to be "
                f"a row of its own, verify with `{flags(group)}`"
            )
            return pair
        elif finding.is_no_evidence and not is_given:
            result.notes.append(
                f"The {found}, so it is not shown that this axis is the batch. If it counts the "
                f"parts of one row, convert with `{others}`."
            )
    if not shared:
        return pair
    settings = pair.settings.model_copy(update={"axes": pair.settings.axes | shared})
    reopened = ModelPair.open(pair.original, pair.batched, settings)
    return replace(reopened, grouped=pair.grouped, scratch=pair.scratch)


def _lacks_the_batch(pair: ModelPair, name: str) -> bool:
    """Whether the file names its batch in other inputs, and declares this one as it was."""
    inputs = pair.batched_interface.inputs
    named = {key for key, spec in inputs.items() if any(map(says_batch, spec.shape or ()))}
    return bool(named) and name not in named and inputs[name] == pair.interface.inputs[name]


def _is_given(pair: ModelPair, name: str, axis: int) -> bool:
    rank = len(pair.interface.inputs[name].shape or ())
    return pair.settings.axes.get(name) in (axis, axis - rank)


def takes_batches(original: Path, settings: VerifySettings) -> bool:
    """Whether a model names a batch axis, and running it does not contradict that name."""
    interface = Interface.of(outline(original))
    if not names_its_batch(interface):
        return False
    probe = probe_if_in_doubt(original, interface, settings)
    return probe is None or not settle(probe, settings.axes).inputs


def report(pair: ModelPair, unbatcher: Unbatcher, result: Verification) -> None:
    """Record the axes in `result`, with a note on shared inputs that the user did not ask for."""
    if pair.one_row:
        return
    result.axes = pair.axes | unbatcher.axes
    shared = [name for name, axis in pair.axes.items() if axis == "shared"]
    if unrequested := [name for name in shared if name not in pair.settings.axes]:
        result.notes.append(
            f"The batched model has no batch axis on {quoted(unrequested)}, so all rows share it."
        )
