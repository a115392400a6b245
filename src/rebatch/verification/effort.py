"""How much a verification does, and how much memory it takes for that.

Both follow from the graph's estimated cost and the settings, never from a clock, so that one seed
gives one verdict.
"""

from __future__ import annotations

from dataclasses import dataclass

from rebatch.graph.cost import SLOW_SECONDS, Cost
from rebatch.settings import VerifySettings

DEFAULT = 1.0
KEPT_BYTES = 128 << 20  # for the rows and results that one check holds
BATCH_BYTES = 192 << 20  # for the values of one batch; the runtime takes about twice as much


@dataclass(frozen=True)
class Effort:
    factor: float

    @classmethod
    def of(cls, settings: VerifySettings) -> Effort:
        return cls(settings.effort or DEFAULT)

    def at_least_usual(self) -> Effort:
        """For a search or a statistical test, which is worth nothing if it is cut short."""
        return Effort(max(self.factor, 1))

    def runs(self, cost: Cost, seconds: float, most: float, fewest: int = 0) -> int:
        """How often a row can be run in about this time. The factor scales all but `fewest`."""
        return max(fewest, int(self.factor * min(seconds / cost.seconds, most)))

    def is_slow(self, cost: Cost) -> bool:
        return cost.seconds > SLOW_SECONDS * max(self.factor, 1)

    def pool_size(self, cost: Cost) -> int:
        """Enough rows to reach rare branches, but fewer if they are slow or large."""
        by_time = max(self.runs(cost, 1.0, 384, fewest=12), self.runs(cost, 0.1, 1536))
        return min(by_time, max(rows_to_keep(cost), 4))


def rows_to_keep(cost: Cost, fraction: float = 1) -> int:
    """How many rows fit, with their results, into this fraction of a check's memory."""
    return int(fraction * KEPT_BYTES / max(cost.row_bytes, 1))


def largest_batch(cost: Cost) -> int:
    return BATCH_BYTES // max(cost.peak_bytes, 1)
