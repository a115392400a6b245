"""Choose for each call between the pool and shares, and the tile, where tuning has not chosen.

The choice follows from the graph, the shapes and the machine. No clock has a say, since the last
bits of a result can depend on how a batch is divided, and would then differ from run to run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array
from rebatch.runtime.session import Session
from rebatch.runtime.shares import RowAxes, Shares

_CACHE_PART = 0.5  # for a tile's largest activation; its operand needs the rest
_WORK_PER_OVERHEAD = 10
_LOCKED_SECONDS = 1e-5  # for which a call holds Python's lock, and so delays every other thread
# Shorter shares lose to the pool, whose threads are already awake.
_SHORTEST_SHARE_SECONDS = 2e-3
_SMALLEST_SHARE = 4  # with fewer rows, one that is left over keeps the other threads waiting


@dataclass(frozen=True)
class Footprint:
    """Rough figures for a batched file on one core."""

    row_seconds: float
    call_seconds: float  # what each call repeats, such as starting nodes and reading the weights
    activation_bytes: int  # the size of a row's largest activation
    # For each input with open sizes, the elements of a row for which the figures hold.
    assumed: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Division:
    """Decides how a file's batches are divided on this machine.

    `scale` is the size of the actual rows, relative to those of the footprint.
    """

    footprint: Footprint
    axes: RowAxes
    threads: int
    cache_bytes: int  # of one core

    def tile(self, scale: float = 1) -> int:
        """As many rows as stay in the cache, or more if the cost of a call needs them."""
        row = self.footprint
        fitting = _CACHE_PART * self.cache_bytes / max(row.activation_bytes * scale, 1)
        overhead = row.call_seconds + self.threads * _LOCKED_SECONDS
        return max(math.ceil(fitting), self._rows_for(_WORK_PER_OVERHEAD * overhead, scale))

    def fewest_rows(self, scale: float = 1) -> int:
        """The smallest batch that gains from shares."""
        long_enough = self._rows_for(_SHORTEST_SHARE_SECONDS, scale)
        return self.threads * max(self.tile(scale), long_enough, _SMALLEST_SHARE)

    def fewest_of_any_size(self) -> int:
        """No smaller batch gains from shares, however large its open sizes are."""
        return self.threads * _SMALLEST_SHARE if self.footprint.assumed else self.fewest_rows()

    def scale(self, feed: Mapping[str, Array], rows: int) -> float:
        """The smallest input counts, since a long cache of keys does not make a long step."""
        assumed = self.footprint.assumed.items()
        return min((feed[n].size / rows / size for n, size in assumed if n in feed), default=1)

    def _rows_for(self, seconds: float, scale: float) -> int:
        return math.ceil(seconds / max(self.footprint.row_seconds * scale, 1e-9))


class PoolOrShares(AnySession):
    """Runs small batches in `pool`, and large ones in shares on `single`, which has one thread."""

    def __init__(self, pool: Session, single: Session, division: Division) -> None:
        self._pool, self._division = pool.call, division
        self._shares = Shares(single.call, division.axes, division.threads)
        self._name, self._axis = next(iter(division.axes.inputs.items()))
        self._fewest = division.fewest_of_any_size()

    def call(self, feed: Mapping[str, Array]) -> dict[str, Any]:
        try:
            rows = feed[self._name].shape[self._axis]
        except (LookupError, AttributeError):  # the model itself reports a bad input
            rows = 0
        if rows >= self._fewest:
            scale = self._division.scale(feed, rows)
            if rows >= self._division.fewest_rows(scale):
                return self._shares.in_tiles(feed, self._division.tile(scale))
        return self._pool(feed)
