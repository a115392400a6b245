"""Check a batched file against its original."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rebatch.progress import Progress, silent
from rebatch.results import Point, Verification
from rebatch.settings import VerifySettings
from rebatch.verification import replay, verifier


def verify(
    original: str | Path,
    batched: str | Path,
    *,
    save_rows: str | Path | None = None,
    **settings: Any,
) -> Verification:
    """Check that row i of `batched` is what `original` returns for row i alone.

    The keywords are those of `VerifySettings`. A mismatch is returned, not raised, and its rows
    are saved to the file `save_rows` if that is given. With `max_error` or `max_flips`, the rows
    may differ within that budget, and the result's `budget` holds the two verdicts.
    """
    paths = Path(original).expanduser(), Path(batched).expanduser()
    return verify_file(
        *paths, VerifySettings.of(settings), None if save_rows is None else Path(save_rows)
    )


def verify_file(
    original: Path,
    batched: Path,
    settings: VerifySettings,
    save_rows: Path | None = None,
    progress: Progress = silent,
) -> Verification:
    return verifier.run(original, batched, settings, save_rows, progress=progress)


def verify_points(
    points: Iterable[Point],
    original: Path,
    batched: Path,
    settings: VerifySettings,
    save_rows: Path | None,
) -> Verification:
    """Verify only the batch sizes of these timed points, which the usual sweep may not include."""
    sizes = sorted({2, *(point.batch for point in points)})
    return verifier.run(original, batched, settings, save_rows, only_sizes=sizes)


def replay_failure(
    original: Path, batched: Path, rows: Path, settings: VerifySettings
) -> Verification:
    """Run the rows of a saved failure, under its settings except where `settings` has others."""
    saved = replay.read(rows)
    merged = VerifySettings.of(saved.settings | settings.model_dump(exclude_defaults=True))
    return verifier.run(original, batched, merged, saved=saved)
