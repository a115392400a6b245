"""Convert a model file to a dynamic batch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from rebatch.api import claims, evidence, retry
from rebatch.api.axes import settle_axes
from rebatch.api.native import keep_original
from rebatch.api.signing import record_verified
from rebatch.discovery import native
from rebatch.engine import sharing
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.errors import ModelError, UsageError, prefixed, quoted
from rebatch.files import atomic, save
from rebatch.files.load import ModelFile, load
from rebatch.progress import Progress, silent
from rebatch.results import Conversion, Verification, VerifiedConversion
from rebatch.runtime.session import check_available
from rebatch.settings import Axis, Claim, ConvertSettings, DataMode, VerifySettings
from rebatch.signature.interface import Interface
from rebatch.signature.metadata import Signature
from rebatch.verification import verifier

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
    looped, which `notes` then says. If that does not help, `MismatchError` is raised. The other
    keywords are those of `rebatch.verify`, and the returned object has the `verification`. With
    `verify=False` the result is written unchecked.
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
    return convert_file(load(source), destination, chosen, external_data)


def inspect(
    src: str | Path,
    axes: Mapping[str, Axis] | None = None,
    *,
    pad_ragged: bool = False,
    operators: Mapping[str, Claim] | None = None,
) -> Conversion:
    """Say which axes `convert` would choose and which nodes would loop. Nothing is written."""
    settings = ConvertSettings.of({"axes": axes, "pad_ragged": pad_ragged, "operators": operators})
    return inspect_file(Path(src).expanduser(), settings)


def inspect_file(source: Path, settings: ConvertSettings) -> Conversion:
    return _batched(load(source), settings)[1]


def tensor_names(source: Path) -> list[str]:
    """The names of a model's inputs and outputs."""
    graph = load(source).model.graph
    return [value.name or "" for value in (*graph.inputs, *graph.outputs)]


def convert_file(
    source: ModelFile,
    destination: Path,
    settings: ConvertSettings,
    data: DataMode = "auto",
    suspects: Suspects = NO_SUSPECTS,
) -> Conversion:
    """Convert and save without verifying. `source.model` is changed, and cannot be used again."""
    save.check_destination(destination, source.files)
    model, conversion = _batched(source, settings, suspects)
    Signature.of(conversion, source.path.name, source.sha256).store(model.metadata_props)
    save.save(model, destination, data)
    return conversion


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
    with atomic.staging(destination) as staged:
        progress("converting")
        conversion = convert_file(loaded, staged, settings, data)
        del loaded  # verification needs the memory
        progress("verifying")
        rows = evidence.rows_file(evidence_folder or staged.parent, source)
        check = verifier.run(source, staged, settings, rows, progress=progress)
        if retried := convert_again(source, staged, check, settings, data, progress, conversion):
            conversion, check = retried.conversion, retried.verification
        record_verified(staged, check)
        evidence.install_if_passed(source, staged, destination, check)
    conversion.notes += [UNSPENT_BUDGET] if settings.has_budget else []
    return VerifiedConversion(**dict(conversion), verification=check)


def convert_again(
    source: Path,
    path: Path,
    check: Verification,
    settings: VerifySettings,
    data: DataMode = "auto",
    progress: Progress = silent,
    conversion: Conversion | None = None,
) -> retry.Retried | None:
    """If the plain conversion at `path` failed its `check`, try to replace it with a right one.

    If it passed and its `conversion` has loops, try the original's own graph, which is faster.
    """
    kept = conversion and check.passed and keep_original(source, path, conversion, settings, data)
    if kept:
        return kept

    def with_claims(staged: Path, chosen: VerifySettings) -> Conversion:
        return convert_file(load(source), staged, chosen, data)

    if claims.blame(source, path, check, with_claims, settings):
        return None

    def attempt(staged: Path, suspects: Suspects) -> Conversion:
        if any(suspects.has_operator(name) for name in settings.operators):
            raise ModelError("A loop would hide a false claim in `operators`.")
        return convert_file(load(source), staged, settings, data, suspects)

    again = retry.with_loops_under_budget if settings.has_budget else retry.with_loops
    return again(source, path, check, attempt, settings, progress)


def _batched(
    source: ModelFile, settings: ConvertSettings, suspects: Suspects = NO_SUSPECTS
) -> tuple[ir.Model, Conversion]:
    settled = settle_axes(source, settings)
    interface = Interface.of(source.model, settled.states.pairs.values())
    applied = settled.applied_to(settings)
    with prefixed(f"Cannot convert {source.path}."):
        transform = Transform(source.model, applied, frozen=settled.frozen)
        model, conversion = transform.run(suspects=suspects)
    settled.explain(conversion)
    if suspects == NO_SUSPECTS:
        conversion.notes += sharing.advice(transform, applied, conversion)
    conversion.notes += native.note(source.path, interface, settings, conversion)
    return model, conversion
