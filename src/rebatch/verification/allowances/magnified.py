"""Under a budget, a row may be further off where the original magnifies any error more."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from rebatch.graph.tolerances import is_float, magnitudes_of
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.faults import RunError
from rebatch.verification.allowances.base import Allowance, Excuse
from rebatch.verification.allowances.noise import probe_of
from rebatch.verification.case import Case
from rebatch.verification.faults import Difference

# So many times the rounding noise of float32, or of float16, is about that of 8 bits.
_LEVEL, _LEVEL_IN_FLOAT16 = 2.0**11, 2.0
_MARGIN = 2  # the noise only resembles the file's errors
_SMEAR = 2.0**-5  # of an output's scale
_RUNS, _USUAL_ROWS = 3, 9


class Magnified(Allowance):
    """Saturated activations do so, for instance: a small error decides the sign of a huge value."""

    name = "magnified"
    bound = 0.5  # the error, or the fraction of flips, that is allowed
    wording = "are over the budget only as far as the original magnifies any error in them"

    def test(self, differences: Sequence[Difference]) -> Iterator[Excuse | None]:
        distances, usual = self.case.distances, self.case.kept(_usual_moves)
        for difference in differences:
            got, want, sizes = difference.got, difference.want, {}
            for name, moved in _moves(self.case, difference.fed).items():
                if name in distances.discrete:  # the usual rows together show no less than one flip
                    fewest = 1 / (_USUAL_ROWS * max(want[name].size, 1))
                    ratio = max(moved / max(usual.get(name, 0), fewest), 1)
                else:
                    ratio = moved / usual[name] if usual.get(name) else 1
                limit = distances.limit(name) * (1 + _MARGIN * (ratio - 1))
                # Most rows have no flip at all, so there the noise's own flips count too.
                limit = max(limit, moved) if name in distances.discrete else limit
                if name in got and distances.of(name, got, want) <= limit:
                    sizes[name] = limit
            yield Excuse(sizes) if sizes else None


def _moves(case: Case, row: Row) -> dict[str, float]:
    """How far the noise moves each of the original's outputs, with flips and all."""
    distances = case.distances
    try:
        probe = probe_of(case)
        base = probe.run(row, {})
        is_coarse = any(map(distances.tolerance.is_coarse, distances.outputs))
        level = _LEVEL_IN_FLOAT16 if is_coarse else _LEVEL
        runs = [probe.run(row, {}, noisy=level) for _ in range(_RUNS)]
    except RunError:
        return {}
    for run, name in itertools.product(runs, distances.discrete):
        run[name] = _without_smear(run[name], base[name])
    return {name: max(distances.of(name, run, base) for run in runs) for name in distances.outputs}


def _without_smear(noisy: Array, base: Array) -> Array:
    """Noise in the arithmetic after a rounding moves every value a little, which is no flip."""
    if not is_float(base.dtype) or noisy.shape != base.shape:
        return noisy
    with np.errstate(invalid="ignore"):
        is_near = np.abs(noisy - base) <= _SMEAR * magnitudes_of(base).max(initial=0)
        return np.where(is_near & (noisy != np.round(noisy)), base, noisy)


def _usual_moves(case: Case) -> dict[str, float]:
    rows = case.pair.sampler.draw(case.main.scenario, _USUAL_ROWS, mixed_scales=False)
    moves = [found for row in rows if (found := _moves(case, row))]
    medians = {name: float(np.median([m[name] for m in moves])) for name in (moves or [{}])[0]}
    return {name: median for name, median in medians.items() if math.isfinite(median)}
