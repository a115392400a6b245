"""Say for each output whether comparing it was evidence of anything."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rebatch.graph import draws
from rebatch.graph.tolerances import is_float
from rebatch.numbered import fold
from rebatch.results import Mismatch, OutputCheck
from rebatch.runtime.arrays import Row
from rebatch.sampling.pair import ModelPair


class Variety:
    """Watches the original's results for outputs that show nothing."""

    def __init__(self) -> None:
        self.varying: set[str] = set()
        self.numeric: set[str] = set()  # the outputs that are not always all NaN
        # A change of size is not a change of value, so results of each shape are compared.
        self._firsts: dict[tuple[str, tuple[int, ...]], int] = {}

    def see(self, result: Row) -> None:
        for name in result.keys() - (self.varying & self.numeric):
            array = result[name]
            if is_float(array.dtype):  # zeros of both signs are equal, and so are all NaNs
                array = np.where(np.isnan(wide := array.astype(float)), np.nan, wide + 0.0)
            if not (is_float(array.dtype) and array.size and np.isnan(array).all()):
                self.numeric.add(name)
            digest = hash(tuple(array.flat) if array.dtype == object else array.tobytes())
            if self._firsts.setdefault((name, array.shape), digest) != digest:
                self.varying.add(name)


def statuses(pair: ModelPair, variety: Variety, reasons: Mapping[str, str]) -> list[OutputCheck]:
    """Classify each output as checked, random or unchecked. `reasons` says why some are."""
    random = draws.random_outputs(pair.model, pinned=False)
    unpinnable = draws.random_outputs(pair.model, pinned=True)

    def status(name: str) -> OutputCheck:
        if name in reasons or name not in variety.numeric:
            return OutputCheck(name=name, status="unchecked", note=reasons.get(name, "is all NaN"))
        if name in random:
            note = "" if name in unpinnable else "compared with the draws pinned, and "
            note += "tested for its distribution and for independent rows over many random draws"
            return OutputCheck(name=name, status="random", note=note)
        if name not in variety.varying:
            return OutputCheck(name=name, status="unchecked", note="never varies")
        return OutputCheck(name=name, status="checked")

    return list(map(status, pair.interface.outputs))


def nothing_checked(outputs: Sequence[OutputCheck], question: str) -> Mismatch | None:
    """The failure of a verification in which no output was evidence of anything."""
    if any(output.status != "unchecked" for output in outputs):
        return None
    reasons = "; ".join(fold(f"{output.name!r} {output.note}" for output in outputs))
    return Mismatch(cause=f"no output could be checked: {reasons}. {question}")
