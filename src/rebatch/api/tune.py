"""Convert a model, and keep the variant that is fastest on this machine."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rebatch.api import evidence
from rebatch.api.axes import settle_axes
from rebatch.api.convert import convert_again
from rebatch.api.native import keep_original
from rebatch.api.signing import record_verified
from rebatch.discovery import native
from rebatch.engine import sharing
from rebatch.engine.transform import Transform
from rebatch.files import atomic, save
from rebatch.files.load import load
from rebatch.progress import Progress, silent
from rebatch.results import Tuned
from rebatch.settings import Axis, TuneSettings
from rebatch.signature.interface import Interface
from rebatch.tuning.tuner import write_fastest


def tune(
    src: str | Path,
    dst: str | Path,
    axes: Mapping[str, Axis] | None = None,
    batch: int = 256,
    threads: int | None = None,
    *,
    seconds: float = 15.0,
    shares: bool = True,
    **settings: Any,
) -> Tuned:
    """Convert `src`, and write the variant that is fastest here at this batch and thread count.

    The winner is verified first. If even the plain conversion fails, `MismatchError` is raised and
    nothing is written. `shares=False` leaves out the variants that are fast only in the runner.
    The other keywords are those of `verify`, and `external_data`.
    `max_error` and `max_flips` state an error budget, inside which the precision may be lowered.
    """
    target = {"batch": batch, "seconds": seconds, "shares": shares}
    given = {"axes": axes, "threads": threads, "tune": target}
    chosen = TuneSettings.of(settings | given)
    source, destination = Path(src).expanduser(), Path(dst).expanduser()
    tuned = tune_verified(source, destination, chosen)
    evidence.require_pass(source, tuned.verification)
    return tuned


def tune_verified(
    source: Path,
    destination: Path,
    settings: TuneSettings,
    evidence_folder: Path | None = None,
    progress: Progress = silent,
) -> Tuned:
    """Write the fastest variant only if it passes verification. A mismatch is returned."""
    save.check_destination(destination, load(source).files)
    with atomic.staging(destination) as staged:
        rows = evidence.rows_file(evidence_folder or staged.parent, source)
        tuned = tune_file(source, staged, settings, rows, progress)
        evidence.install_if_passed(source, staged, destination, tuned.verification)
    return tuned


def tune_file(
    source: Path,
    path: Path,
    settings: TuneSettings,
    save_rows: Path | None = None,
    progress: Progress = silent,
) -> Tuned:
    """Write the fastest variant that passes to `path`, or the plain conversion if none does."""
    path.parent.mkdir(exist_ok=True)
    settled = settle_axes(load(source), settings)
    tuned = write_fastest(source, path, settings, save_rows, progress, settled=settled)
    data = settings.external_data
    # After a failure the file is the plain conversion. One that passes may be lowered on purpose.
    if not tuned.verification.passed and (
        retried := convert_again(source, path, tuned.verification, settings, data, progress)
    ):
        # Loops change which variant is fastest, so the timings so far say nothing.
        tuned = write_fastest(
            source, path, settings, save_rows, progress, retried.suspects, settled
        )
        tuned.conversion.notes.append(retried.note)
    settled.explain(tuned.conversion)
    kept = _keep_original_graph(source, path, tuned, settings)
    record_verified(path, tuned.verification)
    if kept:
        return tuned
    original, conversion = load(source).model, tuned.conversion
    conversion.notes += native.note(source, Interface.of(original), settings, conversion)
    if conversion.looped or conversion.grouped:
        applied = settled.applied_to(settings)
        transform = Transform(original, applied, frozen=settled.frozen)
        conversion.notes += sharing.advice(transform, applied, conversion)
    return tuned


def _keep_original_graph(source: Path, path: Path, tuned: Tuned, settings: TuneSettings) -> bool:
    """Replace a looped winner with the original's own graph, if that batches already."""
    if not tuned.verification.passed or any(x.form != "float32" for x in tuned.tuning.layers):
        return False
    settings = settings.part(
        TuneSettings, batch_sizes=[*(settings.batch_sizes or ()), tuned.tuning.batch]
    )
    kept = keep_original(source, path, tuned.conversion, settings, settings.external_data)
    if kept is not None:
        tuned.conversion, tuned.verification = kept.conversion, kept.verification
        tuned.tuning.kept = "the original's own graph"
    return kept is not None
