"""What one tuning is asked to do, and the verification that each variant has to pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rebatch.discovery.settling import Settled
from rebatch.engine.suspects import Suspects
from rebatch.errors import LoopError, ModelError
from rebatch.files import install
from rebatch.progress import Progress
from rebatch.results import Verification
from rebatch.settings import TuneSettings
from rebatch.verification import verifier


@dataclass(frozen=True)
class Request:
    source: Path
    path: Path  # gets the variant that is kept
    scratch: Path  # a temporary folder on the same file system
    settings: TuneSettings  # the user's, without `settled`: the verifier finds the axes for itself
    settled: Settled
    suspects: Suspects
    save_rows: Path | None
    progress: Progress

    def try_variant(
        self, name: str, file: Callable[[], Path], is_last: bool, notes: list[str]
    ) -> Verification | None:
        """Copy a variant's file to `path`, and return its verification if it is to be kept.

        Otherwise `notes` gets the reason. The last resort is kept even if it fails.
        """
        self.progress(f"verifying {name}")
        try:
            install.copy(file(), self.path)
            settings = self.settings.with_tuned_batch()
            check = verifier.run(self.source, self.path, settings, self.save_rows)
        except (ModelError, LoopError) as error:
            if is_last:
                raise
            notes.append(f"The variant '{name}' was passed over. {error}")
            return None
        if check.mismatch is None or is_last:
            return check
        notes.append(f"The variant '{name}' failed verification: {check.mismatch.cause}.")
        return None
