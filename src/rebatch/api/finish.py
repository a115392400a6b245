"""Verify a converted file, try again with loops, keep the original's graph, and sign the result."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from rebatch.api import claims, retry
from rebatch.api.converter import Converter
from rebatch.api.original_graph import keep_original
from rebatch.api.signing import record_verified
from rebatch.progress import Progress
from rebatch.results import Conversion, Verification
from rebatch.settings import VerifySettings
from rebatch.verification import verifier


@dataclass
class Draft:
    """A plain conversion at `path`. A subclass says what differs for another kind of file."""

    converter: Converter
    path: Path
    conversion: Conversion
    settings: VerifySettings
    save_rows: Path | None
    progress: Progress

    def verify(self) -> Verification:
        source, rows = self.converter.source, self.save_rows
        return verifier.run(source, self.path, self.settings, rows, progress=self.progress)

    def may_convert_again(self) -> bool:
        """Whether any difference from the original is the fault of the conversion."""
        return True

    def may_keep_original(self) -> bool:
        """Whether the original's own graph has all that the file offers."""
        return True

    def go_on_from(self, retried: retry.Retried) -> tuple[Conversion, Verification]:
        """`path` now holds a plain conversion with loops, which has passed."""
        return retried.conversion, retried.verification


class Rewritten(Draft):
    """A file that an earlier stage has tuned or optimised. Replacing it would undo that work."""

    def may_convert_again(self) -> bool:
        return False

    def may_keep_original(self) -> bool:
        return False


@dataclass(frozen=True)
class Finished:
    conversion: Conversion
    verification: Verification
    is_original: bool  # whether the file now holds the original's own graph
    is_changed: bool  # whether it was replaced or signed


def finish(draft: Draft) -> Finished:
    """Leave the best file that passes at the draft's path. If none passes, the draft stays."""
    converter, path, settings = draft.converter, draft.path, draft.settings
    conversion, check = draft.conversion, draft.verify()
    retried = kept = None
    if draft.may_convert_again() and not claims.blame(converter, path, check, settings):
        looped = len(conversion.looped)
        retried = retry.convert_again(converter, path, looped, check, settings, draft.progress)
    if retried:
        conversion, check = draft.go_on_from(retried)
        conversion.notes.append(retried.note)
    if check.passed and draft.may_keep_original():
        kept = keep_original(converter, path, conversion, settings)
    conversion, check = kept or (conversion, check)
    is_signed = record_verified(path, check)
    return Finished(conversion, check, bool(kept), bool(retried or kept or is_signed))
