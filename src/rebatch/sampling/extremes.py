"""Turn ordinary rows into *extreme* ones: negative, huge, tiny, infinite, NaN, sentinels and so on.

What the user gave, as a range or as recorded rows, is never changed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from rebatch.graph import queries
from rebatch.graph.operators import is_discontinuous
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling import landmarks
from rebatch.sampling.draw import MAX_ZERO_ROW_SIZE, Input
from rebatch.sampling.hazards import Hazards

# Each list starts with what matters most, because a slow model gets only a few rows of each kind.
_LARGE = (300, 1e5, 40, 1e9, 3e3, 100, 1e7, 1e3, 1e12, 2e4)
_TINY = (1e-4, 1e-7, 1e-3, 1e-13, 1e-5, 1e-9)
_TINY_IN_FLOAT16 = (3e-3,)  # smaller values lose their digits in that type
_SENTINELS = (-1, -999, 0, 1, -9999, 255, 9999)
# The fraction of an input's elements that change. A fraction of 0 stands for one element.
_FRACTIONS = (1, 0, 0.3)
# A sign of 0 stands for both. Seven signs meet three fractions and the magnitudes in all ways.
_SIGNS = (0, 0, 0, 1, -1, 1, -1)


@dataclass(frozen=True)
class Change:
    """Gives new flattened values for `x`, from its ordinary ones and the number of a turn."""

    x: Input
    values: Callable[[Input, Array, int], ArrayLike]
    elements: Array  # a mask of the elements that may change
    fractions: Sequence[float] = _FRACTIONS


@dataclass(frozen=True)
class Kind:
    purpose: str  # a phrase for the failure message
    changes: dict[str, Change]  # by input name


# How many rows a kind gets, if a kind that is not listed gets one.
WEIGHTS = {"with large values": 3, "with sentinels and thresholds": 2}


class Extremes:
    """The kinds of extreme rows that apply to some inputs, and the rows themselves."""

    def __init__(
        self, inputs: Sequence[Input], graph: ir.Graph, hazards: Hazards, rng: np.random.Generator
    ) -> None:
        self._hazards, self._landmarks, self._rng = hazards, landmarks.numbers(graph), rng
        values = (value for node in queries.nested(graph) for value in node.outputs)
        has_half = any(value.dtype == ir.DataType.FLOAT16 for value in values)
        self._tiny_scales = _TINY_IN_FLOAT16 if has_half else _TINY
        self._has_ties = any(map(is_discontinuous, queries.nested(graph)))
        kinds: dict[str, Kind] = {}
        for x in inputs:
            for purpose, change in self._changes(x):
                if change.elements.any():
                    kinds.setdefault(purpose, Kind(purpose, {})).changes[x.name] = change
        self.kinds = list(kinds.values())

    def rows(self, kind: Kind, ordinary: Sequence[Row], count: int) -> Iterator[Row]:
        """Change all of the kind's inputs together, and each on its own.

        One at a time is needed because the original may reject the values of another.
        """
        groups = [list(kind.changes)]
        groups += [[name] for name in kind.changes] if len(kind.changes) > 1 else []
        for k, names in zip(range(count), itertools.cycle(groups)):
            row = ordinary[int(self._rng.integers(len(ordinary)))]
            turn = k // len(groups) + (k % len(groups) if count < 3 * len(groups) else 0)
            yield row | {name: self._changed(row[name], kind.changes[name], turn) for name in names}

    def _changed(self, array: Array, change: Change, turn: int) -> Array:
        flat, candidates = array.flatten(), np.flatnonzero(change.elements)
        count = max(1, round(len(candidates) * change.fractions[turn % len(change.fractions)]))
        if count < len(candidates):
            candidates = self._rng.choice(candidates, count, replace=False)
        with np.errstate(all="ignore"):
            values = change.values(change.x, flat, turn)
            flat[candidates] = np.broadcast_to(values, flat.shape)[candidates]
        return flat.reshape(array.shape)

    def _changes(self, x: Input) -> Iterator[tuple[str, Change]]:
        free = ~x.is_given.ravel()
        if x.dtype.kind == "O":
            yield "with empty strings", Change(x, lambda *_: np.array("", object), free)
            return
        if x.dtype.kind == "b" or (x.hint.is_mask and (x.hint.high <= 1).all()):
            yield "with a mask that is all zero or has holes", Change(x, self._mask, free, (1,))
            return
        if x.name in self._hazards.keep_ordinary:
            return
        whole = free & (x.hint.is_integer | (not x.is_float))
        if x.dtype.kind != "u":
            yield "with negative integers", Change(x, self._negative, whole)
        if x.name in self._hazards.keep_small:
            return
        yield "with integers just outside their usual range", Change(x, self._outside, whole)
        sentinels = functools.partial(self._sentinels, self._rng.permutation(self._landmarks))
        yield "with sentinels and thresholds", Change(x, sentinels, free & ~x.hint.is_integer)
        if not x.is_float:
            yield "with integers from their type's whole range", Change(x, self._wide, free)
            return
        free = free & ~whole
        yield "with large values", Change(x, self._large, free)
        # A large input of tiny values is like a blank image, on which all positions tie.
        if free.size <= MAX_ZERO_ROW_SIZE or not self._has_ties:
            yield "with tiny values", Change(x, self._tiny, free, (1, 1, 1, 1, 0.3))
        yield "with NaN", Change(x, lambda *_: np.nan, free, (0, 1, 0.3))
        yield "with infinite values", Change(x, self._infinite, free, (0, 0, 0.3, 1, 1))

    def _mask(self, x: Input, ordinary: Array, turn: int) -> Array:
        """All zero, without the first token, padded at the start, or all one."""
        position, size = np.arange(ordinary.size), ordinary.size
        patterns = (
            np.zeros(size, bool),
            (position > 0) & (self._rng.random(size) < 0.5),
            position >= self._rng.integers(size),
            np.ones(size, bool),
        )
        return patterns[turn % len(patterns)]

    def _negative(self, x: Input, ordinary: Array, turn: int) -> Array:
        """An index counts from the end of its table, and other integers from -1 downwards."""
        span = x.hint.high - x.hint.low + 1
        from_end = np.where(np.isfinite(span), ordinary - span, -1.0 - np.abs(ordinary))
        small = -self._rng.integers(1, 4 if turn % 4 == 1 else 100, ordinary.shape)
        return _within_type(small if turn % 2 else from_end, x)

    def _outside(self, x: Input, ordinary: Array, turn: int) -> Array:
        high = np.where(np.isfinite(x.hint.high), x.hint.high, 9)
        low = np.where(np.isfinite(x.hint.low), x.hint.low, 0)
        far = high + self._rng.integers(1, 300, ordinary.shape)
        return _within_type((far, high + 1, far, low - 1)[turn % 4], x)

    def _wide(self, x: Input, ordinary: Array, turn: int) -> Array:
        """Integers with any number of bits, and the ends of the type."""
        info, rng = np.iinfo(x.dtype), self._rng
        drawn = rng.integers(info.min, info.max, ordinary.shape, x.dtype, endpoint=True)
        if turn % 4 == 3:
            return rng.choice(np.array([info.min, info.max], x.dtype), ordinary.shape)
        dropped_bits = rng.integers(0, info.bits - 4, ordinary.shape if turn % 4 == 2 else ())
        return drawn >> dropped_bits.astype(x.dtype) if turn % 4 else drawn

    def _sentinels(self, own: Array, x: Input, ordinary: Array, turn: int) -> Array:
        """The graph's `own` numbers exactly, since `<` and `<=` differ only there."""
        # Zero and one are in most graphs, and are rarely sentinels.
        own = own[np.argsort(np.isin(own, (0, 1)), kind="stable")]
        marks = np.concatenate([own, _SENTINELS])
        marks = marks[np.abs(marks) <= 1e12] if x.is_float else marks
        if turn % 2 == 0 and (ordinary.size <= MAX_ZERO_ROW_SIZE or turn % len(_FRACTIONS)):
            return _within_type(marks[turn // 2 % len(marks)], x)
        mixed = self._rng.choice(own if len(own) and turn % 4 == 1 else marks, ordinary.shape)
        tests = [*x.hint.thresholds, *x.hint.equals]
        for k in self._rng.permutation(len(tests)) if turn % 4 == 1 else ():
            elements, numbers = tests[k]
            mixed[elements] = numbers
        return _within_type(np.where(np.abs(mixed) <= 1e12, mixed, ordinary), x)

    def _large(self, x: Input, ordinary: Array, turn: int) -> Array:
        """Go up a ladder of magnitudes, which also passes the graph's largest limit."""
        limits = np.abs(self._landmarks)
        largest = limits[limits < 1e30].max(initial=0)
        ladder = [*_LARGE[:2], largest * 30, *_LARGE[2:]] if largest > 1e3 else list(_LARGE)
        scale = min(ladder[turn % len(ladder)], float(ml_dtypes.finfo(x.dtype).max) / 4)
        drawn = self._rng.standard_normal(ordinary.size)
        if sign := _SIGNS[turn % len(_SIGNS)]:
            drawn = np.abs(drawn) * sign
        # Half of the rows stay in the domain of a Log or Sqrt, where NaN would hide the rest.
        if turn % 2 == 0:
            drawn = np.where(np.isfinite(x.hint.low), np.abs(drawn), drawn)
        return _within_type(drawn * scale, x)

    def _tiny(self, x: Input, ordinary: Array, turn: int) -> Array:
        scales = self._tiny_scales
        return self._rng.standard_normal(ordinary.size) * scales[turn % len(scales)]

    def _infinite(self, x: Input, ordinary: Array, turn: int) -> Array:
        signs = (1, -1, self._rng.choice((1, -1), ordinary.shape))
        return np.asarray(np.inf * signs[turn % 5 % 3])


def _within_type(values: ArrayLike, x: Input) -> Array:
    info = ml_dtypes.finfo(x.dtype) if x.is_float else np.iinfo(x.dtype)
    # The largest 64-bit integer is no float64, so stay just below it.
    high = float(info.max) if x.is_float or info.bits < 64 else np.nextafter(float(info.max), 0)
    return np.asarray(np.clip(np.asarray(values), float(info.min), high))
