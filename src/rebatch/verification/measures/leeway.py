"""How far rounding may take a row from the original in a batch, under a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rebatch.graph.tolerances import scales
from rebatch.runtime.arrays import Row
from rebatch.verification.distance import Distances
from rebatch.verification.replay import Limit

# The factors on the worst row at batch 1, and on its 90th percentile.
_WORST_MARGIN, _USUAL_MARGIN = 3, 2


@dataclass(frozen=True)
class Leeway:
    """It goes by the file's own distances from the original at batch 1."""

    limits: dict[str, Limit]

    @classmethod
    def of(cls, distances: Distances, results: Sequence[tuple[Row, Row]], on_cpu: bool) -> Leeway:
        """`results` holds the file's result at batch 1 and the original's, for each row."""
        limits = {}
        for name in distances.outputs if results else ():
            scale = None
            if name in distances.continuous:
                sizes = [scales(want[name]).min() for _, want in results if want[name].size]
                scale = float(np.median(sizes or [0]))
            found = [distances.of(name, got, want, scale or 0) for got, want in results]
            finite = [distance for distance in found if distance < math.inf] or [0.0]
            # Other providers may lower the precision only from some batch size on, as cuBLAS does.
            least = 0.0 if on_cpu else distances.limit(name)
            usual = _USUAL_MARGIN * float(np.quantile(finite, 0.9))
            limits[name] = Limit(scale, _WORST_MARGIN * max(*finite, least), max(usual, least))
        return cls(limits)

    def usual(self) -> Leeway:
        return Leeway({name: at._replace(worst=at.usual) for name, at in self.limits.items()})

    def exceeded(self, distances: Distances, got: Row, want: Row) -> bool:
        return any(
            distances.of(name, got, want, limit.least_scale or 0) > limit.worst
            for name, limit in self.limits.items()
            if name in got
        )
