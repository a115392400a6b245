"""Test whether a model treats the slots along an axis as separate rows, and all of them alike.

A *slot* is a position on the axis, and an *entry* is the data in it. The tests compare calls of the
same shape, which use the same kernels, so they suit an axis of a fixed size as well as an open one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from rebatch.discovery.original import Original, Sample
from rebatch.graph.tolerances import RTOL, default_rtols, is_float
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.faults import RunError
from rebatch.signature.frozen import Place

# So many calls tell a slot that is unlike the others from one in which rounding flipped a value.
CALLS = 6
# A kernel may round differently in another slot, so moved entries get a wider tolerance.
_MOVED_FACTOR = 10

# An output that lacks the axis has the place None. It belongs to the first slot, since a model that
# was traced at batch 1 often reads that slot alone.
P = TypeVar("P", bound=Place | None)


class ShapeVaries(Exception):
    """The shape of the output that this names depends on the data in the slots."""


class Slots:
    """An axis with `count` slots, which are filled in each of the `calls`.

    The methods raise `ShapeVaries`, and `RunError` if the model does.
    """

    def __init__(self, original: Original, count: int, calls: Sequence[Sample]) -> None:
        self._original, self._count, self._calls = original, count, calls
        self._rtols = default_rtols(original.model.graph)

    def follow(
        self,
        inputs: Mapping[str, Place],
        outputs: Mapping[str, Sequence[P]],
        same_extremes: bool = False,
        may_fail: bool = False,
    ) -> dict[str, list[P]]:
        """Replace some slots of `inputs`, and return the outputs that change.

        Each comes with those of its possible places under which the other slots stayed as they
        were. If it has none left, the slots interact.

        With `same_extremes`, the replaced slots hold only copies of the watched entries. Every
        tensor then keeps its minimum and maximum, and with them its quantisation scale. With
        `may_fail`, a call that the model rejects is passed over.
        """
        left: dict[str, list[P]] = {}
        for watched, before, after in self._replacements(inputs, same_extremes, may_fail):
            for name, possible in outputs.items():
                ends, places = (name, before[name], after[name]), left.get(name, possible)
                apart = [p for p in places if not self._changed(*ends, p)[watched].any()]
                if len(apart) < len(places) or self._changed(*ends, None).any():
                    left[name] = apart
            if not all(left.values()):
                break
        return left

    def unlike(self, inputs: Mapping[str, Place], outputs: Mapping[str, Place]) -> list[str]:
        """Move every entry to the next slot, and name the outputs that do not move along."""
        order = np.roll(range(self._count), 1)
        differs = {name: np.zeros((len(self._calls), self._count), bool) for name in outputs}
        for call, (feed, result) in enumerate(self._calls):
            after = self._run(inputs, [feed], order)
            for name, place in outputs.items():
                self._require_same_shape(name, result[name], after[name], place)
                want = self._gathered([result[name]], place, order)
                differs[name][call] = self._changed(name, want, after[name], place, _MOVED_FACTOR)
        if not (names := [name for name in outputs if differs[name].any()]):
            return []
        # Rounding can flip a discontinuity here and there, but hardly in most of a slot or a call.
        table = np.any([differs[name] for name in names], axis=0)
        is_rare = max(table.mean(0).max(), table.mean(1).max()) <= 0.5
        return [] if is_rare and self._original.can_flip else names

    def _replacements(
        self, inputs: Mapping[str, Place], same_extremes: bool, may_fail: bool
    ) -> Iterator[tuple[Array, Row, Row]]:
        """Yield the watched slots, and the results before and after the others were replaced.

        Any two slots differ in some bit of their number, so each is seen without each other one.
        """
        slots, calls = np.arange(self._count), self._calls
        bits = range((self._count - 1).bit_length())
        choices = [slots >> bit & 1 == side for bit in bits for side in (0, 1)]
        for turn in range(max(2 * len(choices), len(calls))):
            watched = choices[turn % len(choices)]
            feed, before = calls[turn % len(calls)]
            other, _ = calls[(turn + 1) % len(calls)]
            try:
                first, last = slots[watched][[0, -1]]
                if same_extremes:
                    before = self._run(inputs, [feed], np.where(watched, slots, first))
                others = last if same_extremes else slots + self._count
                after = self._run(inputs, [feed, other], np.where(watched, slots, others))
            except RunError:
                if may_fail:
                    continue
                raise
            yield watched, before, after

    def _run(self, inputs: Mapping[str, Place], feeds: Sequence[Row], order: Array) -> Row:
        """Run the first of `feeds`, with the slots of `inputs` filled from all of them."""
        filled = {
            name: self._gathered([feed[name] for feed in feeds], place, order)
            for name, place in inputs.items()
        }
        return self._original.session.run(feeds[0] | filled)

    def _gathered(self, wholes: Iterable[Array], place: Place, order: Array) -> Array:
        """Number the entries of `wholes` through, and join those that `order` lists."""
        entries = [entry for whole in wholes for entry in place.split(whole, self._count)]
        return place.join([entries[k] for k in order])

    def _require_same_shape(self, name: str, one: Array, other: Array, place: Place | None) -> None:
        if one.shape != other.shape or (place and one.shape[place.axis] % self._count):
            raise ShapeVaries(name)

    def _changed(
        self, name: str, before: Array, after: Array, place: Place | None, factor: float = 1
    ) -> Array:
        """For each slot, whether its part of an output differs by more than rounding."""
        self._require_same_shape(name, before, after, place)
        changed = np.zeros(self._count, bool)
        if name in self._original.random_outputs:
            return changed
        count = self._count if place else 1
        before, after = (  # [slots, elements]
            np.stack(place.split(a, count) if place else [a]).reshape(count, -1)
            for a in (before, after)
        )
        if is_float(before.dtype):
            before, after = before.astype(np.float64), after.astype(np.float64)
            scale = np.abs(before).max(1, initial=0, where=np.isfinite(before), keepdims=True)
            atol = factor * self._rtols.get(name, RTOL[ir.DataType.FLOAT]) * scale
            same = np.isclose(before, after, rtol=0, atol=atol, equal_nan=True)
        else:
            same = before == after
        changed[:count] = ~same.all(1)
        return changed
