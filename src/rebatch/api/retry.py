"""After a mismatch, convert again with the nodes that differ in a per-row loop.

A looped node runs as it does in the original, so this trades speed for a right result when a rule
is at fault. The last resort is one loop around the whole original, which also mends a model that
magnifies rounding. A user's false claim about an operator is named, and not looped.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rebatch.api.converter import Converter
from rebatch.engine.suspects import EVERYTHING, NO_SUSPECTS, Suspects
from rebatch.errors import ModelError
from rebatch.files import atomic
from rebatch.files.install import install
from rebatch.progress import Progress
from rebatch.results import Conversion, Mismatch, Verification
from rebatch.settings import VerifySettings
from rebatch.verification import replay, verifier

MAX_RETRIES = 4  # with loops for single nodes


@dataclass(frozen=True)
class Retried:
    """A conversion that passes because its suspects are looped. `note` tells the user so."""

    suspects: Suspects
    note: str
    conversion: Conversion
    verification: Verification


def convert_again(
    converter: Converter,
    path: Path,
    looped: int,
    check: Verification,
    settings: VerifySettings,
    progress: Progress,
) -> Retried | None:
    """If the plain conversion at `path` is at fault, replace it with one that passes.

    `looped` counts the nodes that it loops already. If none passes, the model and the failure's
    saved rows stay as they are, and `check` gets a note on what was tried.
    """
    if not settings.has_budget:
        return _with_loops(converter, path, looped, check, settings, progress, may_loop_all=True)
    if check.budget is None or check.budget.exact:
        return None
    # The budget is for a lower precision, so a faulty rule is looped even if its error would fit.
    # But a file within its budget does not give up all its speed.
    exactly = settings.without_budget()
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        failed = verifier.run(converter.source, path, exactly, Path(folder, "rows.npz"))
        known = len(failed.notes)
        retried = _with_loops(converter, path, looped, failed, exactly, progress, not check.passed)
    if retried is None:
        check.notes += failed.notes[known:]
        if check.mismatch and failed.mismatch:
            check.mismatch.first_node = failed.mismatch.first_node
        return None
    if check.mismatch and check.mismatch.saved_rows:
        Path(check.mismatch.saved_rows).unlink()
    return replace(retried, verification=verifier.run(converter.source, path, settings))


def blame_claims(
    converter: Converter, path: Path, failed: Verification, settings: VerifySettings
) -> bool:
    """Whether the model passes without some claims in `operators`. If so, the mismatch names them.

    The conversion stays failed, so that a false claim is corrected and not used again elsewhere.
    """
    if (mismatch := failed.mismatch) is None or not settings.operators:
        return False

    def passes_without(names: list[str]) -> bool:
        kept = {name: claim for name, claim in settings.operators.items() if name not in names}
        fewer = settings.model_copy(update={"operators": kept})
        with atomic.staging(path) as staged:
            try:
                converter.write(staged, operators=kept)
                rows = staged.with_name("rows.npz")
                return _check_again(converter.source, staged, fewer, [mismatch], rows).passed
            except ModelError:
                return False

    false = list(settings.operators)
    if not passes_without(false):
        return False
    for name in list(false):
        if (others := [other for other in false if other != name]) and passes_without(others):
            false = others
    for name in false:
        claim = settings.operators[name]
        said = "is elementwise" if claim == "elementwise" else f"batches on axis {claim}"
        mismatch.cause += f"; the claim in `operators` that {name} {said} is false"
    mismatch.cause += ", as the model passes with a loop in its place. Correct or remove it"
    return True


def _with_loops(
    converter: Converter,
    path: Path,
    looped: int,
    failed: Verification,
    settings: VerifySettings,
    progress: Progress,
    may_loop_all: bool,
) -> Retried | None:
    if (first := failed.mismatch) is None or settings.loop_all:
        return None
    failures, tried = [first], NO_SUSPECTS
    with atomic.staging(path) as staged:
        for suspects in _suspects(failures, may_loop_all):
            if settings.forbid_loops:
                failed.notes.append(
                    f"Running {suspects} in a per-row loop was not tried, as loops are forbidden."
                )
                break
            if any(map(suspects.has_operator, settings.operators)):
                failed.notes.append(
                    f"Running {suspects} in a per-row loop was not tried, as that would hide a "
                    "false claim in `operators`."
                )
                break
            progress(f"converting again, with a loop for {suspects}")
            tried, rows = suspects, staged.with_name(f"rows-{len(failures)}.npz")
            try:
                conversion = converter.write(staged, suspects)
                if len(conversion.looped) == looped and not suspects.everything:
                    continue  # the node was in a loop already
                looped = len(conversion.looped)
                check = _check_again(converter.source, staged, settings, failures, rows)
            except ModelError:
                continue
            if check.mismatch is None:
                install(staged, path)
                if first.saved_rows:
                    Path(first.saved_rows).unlink()
                return Retried(suspects, _note(first, suspects), conversion, check)
            failures.append(check.mismatch)
    if tried != NO_SUSPECTS:
        failed.notes.append(f"Converting again with a per-row loop for {tried} did not help.")
    return None


def _suspects(failures: list[Mismatch], may_loop_all: bool) -> Iterator[Suspects]:
    """What to loop in each try. The caller adds the mismatch of a try to `failures`."""
    suspects = NO_SUSPECTS
    for _ in range(MAX_RETRIES):
        node = failures[-1].first_node
        if not node or suspects.including(node) == suspects:
            break
        suspects = suspects.including(node)
        yield suspects
    # A mismatch without a batch is about the file as a whole, so no loop mends it.
    if may_loop_all and failures[-1].batch is not None:
        yield EVERYTHING


def _note(first: Mismatch, suspects: Suspects) -> str:
    speed = "no faster than a loop over the original" if suspects.everything else "slower"
    return (
        f"The first conversion failed verification: {first.cause}. It was converted again with a "
        f"per-row loop for {suspects}, which passes but is {speed}."
    )


def _check_again(
    source: Path, batched: Path, settings: VerifySettings, failures: list[Mismatch], rows: Path
) -> Verification:
    """Replay the earlier failures first, so that a retry cannot pass by drawing other rows.

    A try that fails on those rows is also spared the whole verification, which is slow.
    """
    for earlier in failures:
        if earlier.saved_rows:
            saved = replay.read(Path(earlier.saved_rows))
            if not (check := verifier.run(source, batched, settings, saved=saved)).passed:
                return check
    return verifier.run(source, batched, settings, rows)
