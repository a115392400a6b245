"""Search for rows that meet a condition, guided by the margins that the gauge reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.space import RowSpace
from rebatch.verification.probes.gauge import Reading

_FACTORS = (-1, 4, -4, 30, -30, 0.1, 1e3, -1e3, 1e-3, 0, 1e5, -1e5, 1e-6)
_LEVELS = (1, -1, 10, -10, 300, -300, 1e4, -1e4)
# The multiples of the estimated distance to the boundary that a step tries. Those near 1 land in a
# narrow window.
_STEPS = (1.0001, 1.01, 1.3, 2, 5, 20, 0.5, 0.1)
_MAX_DIRECTIONS = 48
_MAX_FAILED_STEPS = 3
_HALVINGS = 10


class Search:
    """A search for one condition, which is given by its position in the gauge's readings."""

    def __init__(
        self,
        read: Callable[[Row], Reading | None],
        space: RowSpace,
        condition: int,
        rng: np.random.Generator,
    ) -> None:
        self._read, self._space, self._condition, self._rng = read, space, condition, rng

    def approach(self, start: Reading) -> Iterator[Reading | None]:
        """Yield the reading of each row that is tried, until the margin stops rising.

        The caller stops at a row that meets the condition, or when it has no runs left.
        """
        point = self._space.point(start.row)
        if not point.size:
            return
        # Scaling or shifting the whole row comes first, because it is cheap and meets most
        # conditions. The steps then start from the ordinary row, which saturates no activation.
        leaps = [point * factor for factor in _FACTORS]
        leaps += [level * (1 + np.abs(point)) for level in _LEVELS]
        best = start
        for leap in leaps:
            yield (reading := self._at(start, leap))
            best = max(best, reading or best, key=self._margin)
        yield from self._climb(start)
        if best is not start:
            yield from self._climb(best)

    def around_boundary(self, outside: Reading, inside: Reading) -> list[Row]:
        """Rows on the line between these two: just outside, just inside, and far inside.

        The first two show a threshold that is slightly off, and the others a missing limit. None
        lies on the boundary itself, where rounding would decide the outcome.
        """
        start = self._space.point(outside.row)
        line = self._space.point(inside.row) - start
        low, high = 0.0, 1.0
        for _ in range(4 * _HALVINGS):
            if high - low <= high / 2**_HALVINGS:
                break
            middle = (low + high) / 2
            reading = self._at(inside, start + middle * line)
            is_inside = reading is not None and reading.met[self._condition]
            low, high = (low, middle) if is_inside else (middle, high)
        places = (2 * low - high, 2 * high - low, 1.1 * high, 2 * high, 3 * high, 5 * high)
        return [self._space.moved(inside.row, start + place * line) for place in places]

    def _climb(self, best: Reading) -> Iterator[Reading | None]:
        """Newton's method, with a slope that is estimated from small changes of the row."""
        failed_steps = 0
        while failed_steps < _MAX_FAILED_STEPS:
            start, point = best, self._space.point(best.row)
            # After a failure the changes are larger, to get off a plateau such as that of a Round.
            size = (float(np.abs(point).mean()) or 1.0) * 0.01 * 15**failed_steps
            direction, rise = np.zeros_like(point), 0.0
            for change in self._changes(point.size, size):
                yield (reading := self._at(start, point + change))
                gain = self._margin(reading) - self._margin(start)
                if np.isfinite(gain):
                    direction += gain * change
                    rise += gain**2
            for step in _STEPS if rise else ():
                distance = max(-self._margin(start), rise**0.5 * 1e-3)
                yield (reading := self._at(start, point + direction * (step * distance / rise)))
                best = max(best, reading or best, key=self._margin)
            is_nearer = self._margin(best) > 0.98 * self._margin(start)
            failed_steps += not is_nearer or best is start

    def _changes(self, count: int, size: float) -> Iterator[Array]:
        """Change each element in turn or, in a large row, each of some random groups of them."""
        groups = self._rng.permutation(count) % _MAX_DIRECTIONS
        sizes = np.where(self._space.is_whole, max(round(size), 1), size)
        signed = sizes * self._rng.choice([-1, 1], count)
        for group in range(min(count, _MAX_DIRECTIONS)):
            yield np.where(groups == group, signed, 0)

    def _at(self, template: Reading, point: Array) -> Reading | None:
        return self._read(self._space.moved(template.row, point))

    def _margin(self, reading: Reading | None) -> float:
        return -np.inf if reading is None else float(reading.margin[self._condition])
