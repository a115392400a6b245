"""Test whether a model treats the slots along an axis as separate rows.

A *slot* is a position on the axis, and an *entry* is the data in it. The tests compare calls of the
same shape, which use the same kernels, so they also suit an axis whose size is fixed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import Session
from rebatch.settings import Axis
from rebatch.signature.rows import join, split

# A kernel may round differently in another slot, so moved entries get a wider tolerance.
_MOVED_FACTOR = 10


@dataclass(frozen=True)
class Slots:
    """An axis of a model with `count` slots. Its methods raise `RunError` if the model does."""

    session: Session
    count: int
    inputs: Mapping[str, int]  # where the axis lies; any other input is taken from the first entry
    outputs: Mapping[str, Axis]  # those to compare; "shared" marks one that lacks the axis
    rtols: Mapping[str, float]  # of each of these outputs

    def interact(self, entries: Sequence[Row], same_extremes: bool = False) -> bool:
        """Whether a slot's result depends on the entries in other slots.

        This needs `2 * count` entries. With `same_extremes`, the other slots hold only copies of
        the watched entries. Every tensor then keeps its minimum and maximum, and with them its
        quantisation scale.
        """
        slots = range(self.count)
        first, others = list(entries[: self.count]), list(entries[self.count :])
        before = None if same_extremes else self._results(first)
        for watched in (slots[::2], slots[1::2]):
            if same_extremes:
                copies, others = ([first[watched[end]]] * self.count for end in (0, -1))
                before = self._results([(first if k in watched else copies)[k] for k in slots])
            after = self._results([(first if k in watched else others)[k] for k in slots])
            assert before is not None
            if any(self._differ(before[k], after[k]) for k in watched):
                return True
        return False

    def share_unlike(self, entries: Sequence[Row]) -> float:
        """The share of `count` entries whose result changes when they move to another slot."""
        first = list(entries[: self.count])
        order = [*range(1, self.count, 2), *range(0, self.count, 2)]  # the entry for each slot
        before, after = self._results(first), self._results([first[k] for k in order])
        moved = [(before[k], after[slot]) for slot, k in enumerate(order) if slot != k]
        return float(np.mean([self._differ(a, b, _MOVED_FACTOR) for a, b in moved]))

    def _results(self, entries: Sequence[Row]) -> list[Row]:
        """Each slot's part of the outputs.

        An output that lacks the axis belongs to the first slot, since a model that was traced at
        batch 1 often reads that slot alone.
        """
        whole = self.session.run(feed(entries, self.inputs))
        results: list[Row] = [{} for _ in entries]
        for name, axis in self.outputs.items():
            if axis == "shared":
                results[0][name] = whole[name]
            elif whole[name].shape[0 if axis == "new" else axis] % self.count == 0:
                for result, part in zip(results, split(whole[name], axis, self.count), strict=True):
                    result[name] = part
        return results

    def _differ(self, first: Row, second: Row, factor: float = 1) -> bool:
        return any(
            not _close(first[name], second[name], factor * self.rtols[name])
            for name in first.keys() & second.keys()
        )


def feed(entries: Sequence[Row], inputs: Mapping[str, int]) -> Row:
    """Join entries along the axes in `inputs`. Any other input is taken from the first entry."""
    return join(entries, {name: inputs.get(name, "shared") for name in entries[0]})


def _close(first: Array, second: Array, rtol: float) -> bool:
    if first.shape != second.shape or not is_float(first.dtype):
        return np.array_equal(first, second)
    first, second = first.astype(np.float64), second.astype(np.float64)
    scale = np.abs(first).max(initial=0, where=np.isfinite(first))
    return np.allclose(first, second, rtol=0, atol=rtol * scale, equal_nan=True)
