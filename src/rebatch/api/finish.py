"""Verify a converted file, try again with loops, keep the original's graph, and sign the result."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx

from rebatch.api import retry
from rebatch.api.converter import Converter
from rebatch.api.original_graph import keep_original
from rebatch.files import atomic
from rebatch.progress import Progress
from rebatch.results import BudgetCheck, Conversion, Verification
from rebatch.settings import VerifySettings
from rebatch.signature.metadata import KEY, Signature, Tolerated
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
    if draft.may_convert_again() and not retry.blame_claims(converter, path, check, settings):
        looped = len(conversion.looped)
        retried = retry.convert_again(converter, path, looped, check, settings, draft.progress)
    if retried:
        conversion, check = draft.go_on_from(retried)
        conversion.notes.append(retried.note)
    if check.passed and draft.may_keep_original():
        kept = keep_original(converter, path, conversion, settings)
    conversion, check = kept or (conversion, check)
    is_signed = _sign(path, check)
    return Finished(conversion, check, bool(kept), bool(retried or kept or is_signed))


def _sign(path: Path, check: Verification) -> bool:
    """Put the verified padding and tolerance into the signature, and say whether that changed it.

    The graph and the data files stay as they were verified.
    """
    if not check.passed:
        return False
    budget = check.budget or BudgetCheck()
    given = Tolerated(
        rtol=check.rtol, atol=check.atol, max_error=budget.max_error, max_flips=budget.max_flips
    )
    shown = {"padding": check.padding, "tolerance": None if given == Tolerated() else given}
    if not (shown := {key: value for key, value in shown.items() if value is not None}):
        return False
    proto = onnx.ModelProto.FromString(path.read_bytes())
    entry = next(entry for entry in proto.metadata_props if entry.key == KEY)
    metadata = {KEY: entry.value}
    signature = Signature.read(metadata, path)
    assert signature is not None
    if (signed := signature.model_copy(update=shown)) == signature:
        return False
    signed.store(metadata)
    entry.value = metadata[KEY]
    with atomic.staging(path) as staged:
        staged.write_bytes(proto.SerializeToString())
        atomic.move(staged, path)
    return True
