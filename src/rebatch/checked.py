"""Write a model only after it has been verified."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from rebatch.files import save
from rebatch.results import Verification
from rebatch.verification import replay

Check = Callable[[Path, Path], Verification]  # the model to check, and where its failing rows go


def install_if_verified(
    original: Path, staged: Path, destination: Path, check: Check, evidence: Path
) -> Verification:
    """A model that fails goes to the folder `evidence` instead, so that its rows can be replayed."""
    rows = evidence / f"{original.stem}_failing_rows.npz"
    result = check(staged, rows)
    if result.mismatch is None:
        save.install(staged, destination)
    elif result.mismatch.saved_rows:
        rejected = evidence / "rejected" / staged.name
        save.copy(staged, rejected)
        result.mismatch.replay = replay.command(original, rejected, rows)
    return result
