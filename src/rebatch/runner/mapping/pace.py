"""Learn from the calls so far how large a batch should be.

A small batch pays the fixed cost of a call for few rows, and a large one falls out of the cache.
The size of a batch is its number of input values, so that long rows make short batches.
"""

from __future__ import annotations

import statistics
from collections import Counter

_AS_FAST = 1.08  # sizes within this factor of the best time per value count as equally good
_LONG_CALL = 0.1  # in seconds; a longer call must be faster to be worth its memory
_SHORT_CALL = 0.005  # in seconds; below this, trying a much larger batch risks little
_RETRY = 16  # every so many calls try a larger size again, since a timing may have been disturbed


class Pace:
    def __init__(self) -> None:
        # A size's level is its number of bits. Each level keeps its fastest call's size and time.
        self._fastest: dict[int, tuple[int, float]] = {}
        self._calls: Counter[int] = Counter()

    def record(self, size: int, seconds: float) -> None:
        level = size.bit_length()
        self._calls[level] += 1
        if level not in self._fastest or seconds / size < self._rate(level):
            self._fastest[level] = size, max(seconds, 1e-9)

    def largest_size(self) -> int:
        """The size that the next batch should not exceed. It is 0 until a call has been timed."""
        if not self._fastest:
            return 0
        best = min(map(self._rate, self._fastest))
        good = [level for level in self._fastest if self._rate(level) <= best * _AS_FAST]
        level = max((k for k in good if self._fastest[k][1] < _LONG_CALL), default=min(good))
        # The first call of a size has to allocate its memory, so it takes a second to judge it.
        if self._calls[level + 1] < 2 or self._calls.total() % _RETRY == 0:
            is_top = level == max(self._fastest)
            level += 2 if is_top and self._fastest[level][1] < _SHORT_CALL else 1
        return (1 << level) - 1

    def call_cost(self) -> float:
        """The fixed cost of a call, as the number of values that take as long."""
        if not self._fastest:
            return 0.0
        best = min(self._fastest, key=self._rate)
        small = [call for level, call in self._fastest.items() if level < best]
        return statistics.median(
            [seconds / self._rate(best) - size for size, seconds in small] or [0]
        )

    def _rate(self, level: int) -> float:
        size, seconds = self._fastest[level]
        return seconds / size
