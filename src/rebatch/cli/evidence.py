"""Keep what it takes to replay a mismatch."""

from __future__ import annotations

from pathlib import Path

from rebatch.files import save
from rebatch.results import Verification
from rebatch.verification import replay


def keep_evidence(original: Path, rejected: Path, check: Verification) -> None:
    """A model that fails is not written to its destination, so it goes beside its saved rows."""
    if check.mismatch is not None and check.mismatch.saved_rows:
        rows = Path(check.mismatch.saved_rows)
        copy = rows.parent / "rejected" / rejected.name
        save.copy(rejected, copy)
        check.mismatch.replay = replay.command(original, copy, rows)
