"""Say for each output whether comparing it was evidence of anything."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rebatch.graph import draws
from rebatch.graph.tolerances import is_float
from rebatch.results import Mismatch, OutputCheck
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair


def statuses(pair: ModelPair, results: Sequence[Row]) -> list[OutputCheck]:
    """Classify each output as checked, random or unchecked, from the original's `results`."""
    random = draws.random_outputs(pair.model, pinned=False)
    unpinnable = draws.random_outputs(pair.model, pinned=True)
    return [
        _status(name, [result[name] for result in results], name in random, name not in unpinnable)
        for name in pair.interface.outputs
    ]


def nothing_checked(outputs: Sequence[OutputCheck]) -> Mismatch | None:
    """The failure of a verification in which no output was evidence of anything."""
    if any(output.status != "unchecked" for output in outputs):
        return None
    reasons = "; ".join(f"{output.name!r} {output.note}" for output in outputs)
    return Mismatch(
        cause=f"no output could be checked: {reasons}. Give realistic rows with `inputs` "
        "in the config"
    )


def _status(name: str, arrays: Sequence[Array], is_random: bool, is_pinned: bool) -> OutputCheck:
    if is_float(arrays[0].dtype) and all(
        a.size and np.isnan(a.astype(float)).all() for a in arrays
    ):
        return OutputCheck(name=name, status="unchecked", note="is all NaN")
    if is_random:
        note = "compared with the draws pinned, and " if is_pinned else ""
        note += "tested for its distribution and for independent rows over many random draws"
        return OutputCheck(name=name, status="random", note=note)
    # Only results of the same shape are compared, since a change of size is not a change of value.
    firsts = {a.shape: a for a in reversed(arrays)}
    if all(np.array_equal(a, firsts[a.shape], equal_nan=a.dtype.kind == "f") for a in arrays):
        return OutputCheck(name=name, status="unchecked", note="never varies")
    return OutputCheck(name=name, status="checked")
