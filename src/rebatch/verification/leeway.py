"""How far a row lies from the original's result, and how far rounding may take it in a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rebatch.graph import draws
from rebatch.graph.tolerances import scales
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair
from rebatch.verification.compare import Tolerance
from rebatch.verification.discrete import discrete_outputs

# The factors on the worst row at batch 1, and on its 90th percentile.
_WORST_MARGIN, _USUAL_MARGIN = 3, 2


def row_error(got: Array, want: Array, least_scale: float = 0.0) -> float:
    """One output's error in one row. It is infinite if NaN or infinity lie in other places."""
    left, right = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.abs(left - right) / np.maximum(scales(want), least_scale)
    errors = np.where((left == right) | (np.isnan(left) & np.isnan(right)), 0.0, errors)
    largest = float(errors.max(initial=0))
    return math.inf if math.isnan(largest) else largest


def is_lost(got: Array, want: Array) -> bool:
    """Whether `got` has NaN or infinity where `want` has a number."""
    return bool((np.isfinite(want.astype(float)) & ~np.isfinite(got.astype(float))).any())


class Limit(NamedTuple):
    """For one output: an error or, if `least_scale` is None, the share of values that flip."""

    # A result near zero would make any difference look huge, so the scale has this floor.
    least_scale: float | None
    worst: float  # for any one row
    usual: float  # for most rows of a batch size


@dataclass(frozen=True)
class Leeway:
    """How far from the original a row may lie in a batch, going by the file's rows at batch 1."""

    limits: dict[str, Limit]

    @classmethod
    def of(
        cls, pair: ModelPair, tolerance: Tolerance, results: Sequence[tuple[Row, Row]]
    ) -> Leeway:
        """`results` holds the file's result at batch 1 and the original's, for each row."""
        if not results:
            return cls({})
        limits, discrete = {}, discrete_outputs(pair.model, results[0][1])
        # Other providers may lower the precision only from some batch size on, as cuBLAS does.
        settings = pair.settings if pair.execution.provider != "cpu" else None
        for name in results[0][1].keys() - draws.random_outputs(pair.model, pinned=True):
            scale, budget = None, settings and settings.max_flips
            if name not in discrete:
                sizes = [scales(want[name]).min() for _, want in results if want[name].size]
                scale, budget = float(np.median(sizes or [0])), settings and settings.max_error
            found = [_distance(tolerance, name, got, want, scale) for got, want in results]
            finite = [distance for distance in found if distance < math.inf] or [0.0]
            limits[name] = Limit(
                scale,
                _WORST_MARGIN * max(*finite, budget or 0.0),
                max(_USUAL_MARGIN * float(np.quantile(finite, 0.9)), budget or 0.0),
            )
        return cls(limits)

    def usual(self) -> Leeway:
        return Leeway({name: at._replace(worst=at.usual) for name, at in self.limits.items()})

    def exceeded(self, tolerance: Tolerance, got: Row, want: Row) -> bool:
        return any(
            _distance(tolerance, name, got, want, limit.least_scale) > limit.worst
            for name, limit in self.limits.items()
            if name in want
        )


def _distance(tolerance: Tolerance, name: str, got: Row, want: Row, scale: float | None) -> float:
    """An output's error or share of flips, which is zero inside the usual tolerance."""
    count = tolerance.gap(name, got[name], want[name]).count
    if scale is None or not count:
        return count / max(want[name].size, 1)
    return row_error(got[name], want[name], scale)
