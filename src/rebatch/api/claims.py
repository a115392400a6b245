"""After a mismatch, find out whether a claim in `operators` is at fault."""

from __future__ import annotations

from pathlib import Path

from rebatch.api import retry
from rebatch.api.converter import Converter
from rebatch.errors import ModelError
from rebatch.files import atomic
from rebatch.results import Verification
from rebatch.settings import VerifySettings


def blame(converter: Converter, path: Path, failed: Verification, settings: VerifySettings) -> bool:
    """Whether the model passes without some claims. If so, the mismatch now names them.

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
                return retry.check_again(converter.source, staged, fewer, [mismatch], rows).passed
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
