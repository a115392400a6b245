"""Measure how far a model's outputs are from those of an earlier one with its architecture."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from rebatch.errors import ModelError
from rebatch.graph.tolerances import default_rtols, is_float
from rebatch.results import Drift
from rebatch.runtime.arrays import Row
from rebatch.settings import VerifySettings
from rebatch.verification.alone import Alone
from rebatch.verification.compare import Tolerance, nans_of
from rebatch.verification.discrete import discrete_outputs
from rebatch.verification.distance import row_error
from rebatch.verification.measures.meter import ENOUGH_ROWS, FRACTION_WITHIN, quantile
from rebatch.verification.trials import accepted

Pair = tuple[Row, Row]  # the results of a model and of its predecessor for one row
# The error of a row that has no finite one, because it has gained NaN or its reference is all
# zeros. It says that the change is as large as the output.
_WHOLLY_CHANGED = 1.0


def measure_drift(
    model: Path, earlier: Iterable[tuple[str, Path]], settings: VerifySettings
) -> Drift | None:
    """Compare `model` with the first of the `earlier` originals, each with its name, that works.

    Only one session is open at a time, and none if there is no earlier model.
    """
    alone, samples = None, []
    for name, path in earlier:
        if alone is None:
            alone = Alone(model, settings)
            samples = alone.samples(alone.open(model), ENOUGH_ROWS)
            if alone.is_random:  # the search for rows has used up draws
                samples = accepted(alone.open(model), [row for row, _ in samples])
        rows = [row for row, _ in samples]
        try:
            reference = {id(row): want for row, want in accepted(alone.open(path), rows)}
        except ModelError:
            continue
        pairs = [(got, reference[id(row)]) for row, got in samples if id(row) in reference]
        if not all(_lacks_numbers(got, want) for got, want in pairs):
            tolerance = Tolerance(default_rtols(alone.model.graph), settings, ())
            figures = _figures(pairs, discrete_outputs(alone.model), tolerance)
            counts = {"from": name, "rows": len(pairs), "recorded": alone.is_recorded}
            return Drift.model_validate(figures | counts)
    return None


def _lacks_numbers(got: Row, want: Row) -> bool:
    """Whether the predecessor has nothing but NaN in a row, or more of it than the model has."""
    own, missing = (sum(int(nans_of(a).sum()) for a in side.values()) for side in (got, want))
    return missing > own or 0 < missing == sum(array.size for array in want.values())


def _figures(
    pairs: Sequence[Pair], discrete: Collection[str], tolerance: Tolerance
) -> dict[str, object]:
    """The error that 99 % of the rows are within, and the largest fraction of flips in an output.

    An output whose shape has changed, as a detector's does, has flipped as a whole. Where nothing
    but flips shows a change, their fraction is the error, so that a limit on it still applies.
    """
    errors: list[tuple[float, str]] = []
    flipped: Counter[str] = Counter()
    values: Counter[str] = Counter()
    for got, want in pairs:
        own = [(0.0, "")]
        for name, reference in want.items():
            if got[name].shape != reference.shape:
                size = max(got[name].size, reference.size, 1)
                flipped[name] += size
            else:
                size = max(reference.size, 1)
                if name in discrete or not is_float(reference.dtype):
                    flipped[name] += tolerance.gap(name, got[name], reference).count
                elif error := row_error(got[name], reference):
                    own.append((_WHOLLY_CHANGED if error == math.inf else error, name))
            values[name] += size
        errors.append(max(own))
    error = quantile(np.array([error for error, _ in errors]), FRACTION_WITHIN)
    output = next(name for size, name in errors if size == error)
    fractions = [(count / values[name], name) for name, count in flipped.items()]
    flips, decision = max(fractions, default=(0, ""))
    if flips and not error:
        error, output = flips, decision
    return {"error": error, "output": output, "flips": flips if flipped else None}
