"""Convert a model, and keep the variant that is fastest on this machine."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rebatch.api import evidence
from rebatch.api.converter import Converter
from rebatch.api.finish import Draft, finish
from rebatch.api.retry import Retried
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.errors import ModelError
from rebatch.files import atomic, save
from rebatch.files.load import load
from rebatch.progress import Progress, silent
from rebatch.results import Conversion, Tuned, Tuning, Verification
from rebatch.runtime.session import check_available
from rebatch.settings import Axis, TuneSettings
from rebatch.tuning.request import Request
from rebatch.tuning.taking import with_timings_of, write_planned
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
    return _finished(write_fastest, source, path, settings, save_rows, progress)[0]


def retune_file(
    source: Path,
    path: Path,
    settings: TuneSettings,
    tuning: Tuning,
    save_rows: Path | None = None,
    progress: Progress = silent,
) -> Tuned:
    """Write the variant that `tuning` kept for a model with the same graph, and time nothing.

    If that variant does not suit this model, a simpler one is written, and `kept` differs.
    """
    write = partial(write_planned, tuning)
    tuned, is_original = _finished(write, source, path, settings, save_rows, progress)
    own = tuned.tuning
    if is_original and own.execution != tuning.execution:
        own.kept += ", run in another way"
    if own.kept != tuning.kept:
        own.notes.append(f"It keeps '{own.kept}' in place of the plan's '{tuning.kept}'.")
    elif not own.retried and not tuning.retried:
        tuned.tuning = with_timings_of(tuning, own)
    return tuned


def _finished(
    write: Callable[[Request], tuple[Tuned, Transform]],
    source: Path,
    path: Path,
    settings: TuneSettings,
    save_rows: Path | None,
    progress: Progress,
) -> tuple[Tuned, bool]:
    """The result, and whether the file holds the original's own graph.

    `write` is called again if loops are needed.
    """
    path.parent.mkdir(exist_ok=True)
    converter = Converter(source, settings, settings.external_data)

    def search(suspects: Suspects) -> Tuned:
        settled = converter.settled
        check_available(settings)
        try:
            with tempfile.TemporaryDirectory(prefix=".tuning-", dir=path.parent) as scratch:
                request = Request(
                    source, path, Path(scratch), settings, settled, suspects, save_rows, progress
                )
                tuned, analysed = write(request)
            converter.explain(tuned.conversion, analysed, suspects)
        except ModelError:
            converter.inspect()  # if the plain conversion is refused, this says what would help
            raise
        return tuned

    first, checked = search(NO_SUSPECTS), settings.with_tuned_batch()
    draft = _Fastest(converter, path, first.conversion, checked, save_rows, progress, first, search)
    done, tuning = finish(draft), draft.tuned.tuning
    if done.is_original:
        tuning.kept = "the original's own graph"
        # That graph was not timed, so the gains are another file's.
        tuning.gain_over_plain, tuning.gain_over_providers = None, {}
    tuned = Tuned(conversion=done.conversion, tuning=tuning, verification=done.verification)
    return tuned, done.is_original


@dataclass
class _Fastest(Draft):
    """The winner of a search, which the tuner has verified while choosing it."""

    tuned: Tuned
    search: Callable[[Suspects], Tuned]

    def verify(self) -> Verification:
        return self.tuned.verification

    def may_convert_again(self) -> bool:
        # After a failure the file is the plain conversion. One that passes may be lowered.
        return not self.tuned.verification.passed

    def may_keep_original(self) -> bool:
        return all(layer.form == "float32" for layer in self.tuned.tuning.layers)

    def go_on_from(self, retried: Retried) -> tuple[Conversion, Verification]:
        # Loops change which variant is fastest, so the timings so far say nothing.
        self.tuned = self.search(retried.suspects)
        return self.tuned.conversion, self.tuned.verification
