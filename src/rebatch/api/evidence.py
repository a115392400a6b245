"""What a failed verification leaves behind, so that it can be replayed."""

from __future__ import annotations

from pathlib import Path

from rebatch.errors import MismatchError, UsageError
from rebatch.files import atomic, install, marks
from rebatch.results import Verification
from rebatch.verification import replay


def rows_file(evidence: Path | None, original: Path) -> Path | None:
    """Where the failing rows of a model go, if there is a folder for evidence."""
    if evidence is None:
        return None
    path = evidence / f"{original.stem}_failing_rows.npz"
    try:
        if atomic.would_destroy(path):
            replay.read(path)
    except UsageError as error:
        raise UsageError(
            f"{path} exists, and is not a failure that rebatch saved, so it was left alone. "
            "Move it away, or give another folder with --save-failure."
        ) from error
    return path


def keep_rejected(original: Path, rejected: Path, check: Verification) -> None:
    """A model that fails is not written to its destination, so it goes beside its saved rows."""
    if check.mismatch is not None and check.mismatch.saved_rows:
        rows = Path(check.mismatch.saved_rows)
        copy = rows.parent / "rejected" / rejected.name
        if atomic.would_destroy(copy) and (not marks.is_marked(copy) or copy.samefile(original)):
            check.mismatch.replay = None
            check.notes.append(
                f"The rejected model was not kept, since another file is at {copy}. "
                "Move that away, or give another folder with --save-failure."
            )
        else:
            install.copy(rejected, copy)
            check.mismatch.replay = replay.command(original, copy, rows)


def install_if_passed(original: Path, staged: Path, destination: Path, check: Verification) -> None:
    if check.passed:
        install.install(staged, destination)
    else:
        keep_rejected(original, staged, check)


def require_pass(original: Path, check: Verification) -> None:
    if check.mismatch is not None:
        raise MismatchError(f"{original}: {check.mismatch.cause}.")
