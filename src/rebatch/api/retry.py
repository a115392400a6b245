"""After a mismatch, convert again with the first node that differs in a per-row loop.

A looped node runs as it does in the original, so this trades speed for a right result when a rule
is at fault.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.errors import ModelError
from rebatch.files import atomic, save
from rebatch.progress import Progress
from rebatch.results import Conversion, Mismatch, Verification
from rebatch.settings import VerifySettings
from rebatch.verification import replay, verifier

MAX_RETRIES = 4


@dataclass(frozen=True)
class Retried:
    """A conversion that passes because its suspects are looped. `note` tells the user so."""

    suspects: Suspects
    note: str
    conversion: Conversion
    verification: Verification


def with_loops(
    source: Path,
    path: Path,
    failed: Verification,
    convert: Callable[[Path, Suspects], Conversion],
    settings: VerifySettings,
    progress: Progress,
) -> Retried | None:
    """Replace the model at `path`, whose check is `failed`, with one that passes.

    If there is none, the model and the failure's saved rows stay as they are, and `failed` gets a
    note on what was tried.
    """
    first = mismatch = failed.mismatch
    if first is None or first.first_node is None or settings.loop_all:
        return None
    if settings.forbid_loops:
        failed.notes.append(
            f"Running {first.first_node} in a per-row loop was not tried, as loops are forbidden."
        )
        return None
    suspects, failures = NO_SUSPECTS, [first]
    with atomic.staging(path) as staged:
        for attempt in range(MAX_RETRIES):
            node = mismatch and mismatch.first_node
            if not node or suspects.including(node) == suspects:
                break
            suspects = suspects.including(node)
            progress(f"converting again, with a loop for {suspects}")
            try:
                conversion = convert(staged, suspects)
                rows = staged.with_name(f"rows-{attempt}.npz")
                check = check_again(source, staged, settings, failures, rows)
            except ModelError:
                break
            if (mismatch := check.mismatch) is None:
                save.install(staged, path)
                note = (
                    f"The first conversion failed verification: {first.cause}. It was converted "
                    f"again with a per-row loop for {suspects}, which passes but is slower."
                )
                conversion.notes.append(note)
                if first.saved_rows:
                    Path(first.saved_rows).unlink()
                return Retried(suspects, note, conversion, check)
            failures.append(mismatch)
    failed.notes.append(
        f"Converting again with a per-row loop for {suspects} did not help. If the model magnifies "
        "rounding, `--loop-all` runs it as it is for each row, which is right but no faster."
    )
    return None


def with_loops_under_budget(
    source: Path,
    path: Path,
    check: Verification,
    convert: Callable[[Path, Suspects], Conversion],
    settings: VerifySettings,
    progress: Progress,
) -> Retried | None:
    """As `with_loops`, for a plain conversion that was checked under an error budget.

    The budget is for a lower precision, so a faulty rule is looped even if its error would fit.
    """
    if check.budget is None or check.budget.exact:
        return None
    exactly = settings.without_budget()
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        failed = verifier.run(source, path, exactly, Path(folder, "rows.npz"))
        known = len(failed.notes)
        retried = with_loops(source, path, failed, convert, exactly, progress)
    if retried is None:
        check.notes += failed.notes[known:]
        if check.mismatch and failed.mismatch:
            check.mismatch.first_node = failed.mismatch.first_node
        return None
    if check.mismatch and check.mismatch.saved_rows:
        Path(check.mismatch.saved_rows).unlink()
    return replace(retried, verification=verifier.run(source, path, settings))


def check_again(
    source: Path, batched: Path, settings: VerifySettings, failures: list[Mismatch], rows: Path
) -> Verification:
    """Replay the earlier failures first, so that a retry cannot pass by drawing other rows."""
    for earlier in failures:
        if earlier.saved_rows:
            saved = replay.read(Path(earlier.saved_rows))
            if not (check := verifier.run(source, batched, settings, saved=saved)).passed:
                return check
    return verifier.run(source, batched, settings, rows)
