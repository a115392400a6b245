"""How far a row lies from the original's result, in the terms of an error budget.

A continuous output's *error* is its largest difference over its scale in that row. For a discrete
output, the fraction of its values that differ is counted instead: its *flips*.
"""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np

from rebatch.graph.tolerances import default_rtols, is_float, scales
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair
from rebatch.verification.compare import Tolerance
from rebatch.verification.discrete import discrete_outputs


class Distances:
    def __init__(self, pair: ModelPair, random: Container[str]) -> None:
        """The types in the original's graph must have been inferred. `random` is left out."""
        settings = pair.settings
        self.tolerance = Tolerance(default_rtols(pair.model.graph), settings, ())
        self.outputs = [name for name in pair.interface.outputs if name not in random]
        self.discrete = discrete_outputs(pair.model) & {*self.outputs}
        self.continuous = {*self.outputs} - self.discrete
        self.usual_error = max(map(self.tolerance.rtol, self.continuous), default=0.0)
        # A budget of flips alone leaves the other outputs their usual tolerance.
        self.max_error = settings.max_error or self.usual_error
        self.max_flips = settings.max_flips or 0.0
        source = "max_error" if settings.max_error else "the tolerance"
        self.stated_error = f"{source} is {self.max_error:g}"  # for messages

    def limit(self, name: str) -> float:
        return self.max_flips if name in self.discrete else self.max_error

    def of(self, name: str, got: Row | None, want: Row, least_scale: float = 0.0) -> float:
        """It is zero inside the usual tolerance. `got` is None if its shapes are wrong."""
        if got is None or got[name].shape != want[name].shape:
            return 1.0 if name in self.discrete else math.inf
        count = self.tolerance.gap(name, got[name], want[name]).count
        if name in self.discrete or not count:
            return count / max(want[name].size, 1)
        return row_error(got[name], want[name], least_scale)


def row_error(got: Array, want: Array, least_scale: float = 0.0) -> float:
    """One output's error in one row. It is infinite if NaN or infinity lie in other places."""
    left, right = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        errors = np.abs(left - right) / np.maximum(scales(want), least_scale)
    if math.isnan(largest := float(errors.max(initial=0))):
        are_equal = (left == right) | (np.isnan(left) & np.isnan(right))
        largest = float(np.where(are_equal, 0.0, errors).max())
    return math.inf if math.isnan(largest) else largest


def is_lost(got: Array, want: Array) -> bool:
    """Whether `got` has NaN or infinity where `want` has a number."""
    if not is_float(want.dtype):
        return False
    return bool((np.isfinite(want.astype(float)) & ~np.isfinite(got.astype(float))).any())
