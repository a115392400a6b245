"""Convert a model file to a dynamic batch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebatch.api import evidence
from rebatch.api.converter import Converter
from rebatch.api.finish import Draft, finish
from rebatch.errors import UsageError, quoted
from rebatch.files import atomic, save
from rebatch.files.load import load
from rebatch.progress import Progress, silent
from rebatch.results import Conversion, VerifiedConversion
from rebatch.runtime.session import check_available
from rebatch.settings import Axis, Claim, ConvertSettings, DataMode, VerifySettings

UNSPENT_BUDGET = (
    "The error budget was used only to verify, and the precision is the original's. Only tuning "
    "lowers it: use `--tune`, `tune: true` in the config, or `rebatch.tune`."
)


def convert(
    src: str | Path,
    dst: str | Path,
    axes: Mapping[str, Axis] | None = None,
    *,
    state: Mapping[str, str | None] | None = None,
    pad_ragged: bool = False,
    forbid_loops: bool = False,
    loop_all: bool = False,
    operators: Mapping[str, Claim] | None = None,
    external_data: DataMode = "auto",
    verify: bool = True,
    **settings: Any,
) -> Conversion:
    """Write `src` with a dynamic batch to `dst`.

    `state` maps each output that is a state to its input, where nothing else shows it.
    `operators` says of a custom operator that it is "elementwise", or on which axis it batches.

    The result is verified first, and written only if it passes. A node whose rule is at fault is
    looped, or else the whole original, which `notes` then says. If that does not help,
    `MismatchError` is raised. The other keywords are those of `rebatch.verify`, and the returned
    object has the `verification`. With `verify=False` the result is written unchecked.
    """
    given = {"axes": axes, "state": state, "pad_ragged": pad_ragged, "forbid_loops": forbid_loops}
    chosen = VerifySettings.of(settings | given | {"operators": operators, "loop_all": loop_all})
    source, destination = Path(src).expanduser(), Path(dst).expanduser()
    if verify:
        converted = convert_verified(source, destination, chosen, external_data)
        evidence.require_pass(source, converted.verification)
        return converted
    if chosen.has_budget:
        raise UsageError(
            "An error budget does not change what `convert` writes. Call `rebatch.tune` with it to "
            "lower the precision, or leave out verify=False to judge the conversion under it."
        )
    if settings:
        raise UsageError(f"{quoted(settings)} only affect verification. Leave out verify=False.")
    return Converter(source, chosen, external_data).write(destination)


def inspect(
    src: str | Path,
    axes: Mapping[str, Axis] | None = None,
    *,
    pad_ragged: bool = False,
    operators: Mapping[str, Claim] | None = None,
) -> Conversion:
    """Say which axes `convert` would choose and which nodes would loop. Nothing is written."""
    settings = ConvertSettings.of({"axes": axes, "pad_ragged": pad_ragged, "operators": operators})
    return Converter(Path(src).expanduser(), settings).inspect()


def tensor_names(source: Path) -> list[str]:
    """The names of a model's inputs and outputs."""
    graph = load(source).model.graph
    return [value.name or "" for value in (*graph.inputs, *graph.outputs)]


def convert_verified(
    source: Path,
    destination: Path,
    settings: VerifySettings,
    data: DataMode = "auto",
    evidence_folder: Path | None = None,
    progress: Progress = silent,
) -> VerifiedConversion:
    """Convert, verify, and write the result only if it passes. A mismatch is returned."""
    check_available(settings)
    loaded = load(source)
    save.check_destination(destination, loaded.files)
    converter = Converter(loaded, settings, data)
    del loaded  # verification needs the memory
    with atomic.staging(destination) as staged:
        progress("converting")
        conversion = converter.write(staged)
        progress("verifying")
        rows = evidence.rows_file(evidence_folder or staged.parent, source)
        done = finish(Draft(converter, staged, conversion, settings, rows, progress))
        evidence.install_if_passed(source, staged, destination, done.verification)
    done.conversion.notes += [UNSPENT_BUDGET] if settings.has_budget else []
    return VerifiedConversion(**dict(done.conversion), verification=done.verification)
