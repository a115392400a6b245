"""Report the batch axes along which verification joined and split the rows."""

from __future__ import annotations

from rebatch.errors import quoted
from rebatch.results import Verification
from rebatch.sampling.pair import ModelPair
from rebatch.signature.unbatch import Unbatcher


def report(pair: ModelPair, unbatcher: Unbatcher, result: Verification) -> None:
    """Record the axes in `result`, with a note on shared inputs that the user did not ask for."""
    if pair.one_row:
        return
    result.axes = pair.axes | unbatcher.axes
    shared = [name for name, axis in pair.axes.items() if axis == "shared"]
    if unrequested := [name for name in shared if name not in pair.settings.axes]:
        result.notes.append(
            f"The batched model has no batch axis on {quoted(unrequested)}, so all rows share it."
        )
