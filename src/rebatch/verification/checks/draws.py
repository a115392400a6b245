"""Checks for outputs that depend on random draws.

With the normal and uniform draws pinned to one value in both models, rows are compared as usual.
With the draws left free, each row's results must be distributed as the original's are, and
independently of the other rows'.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rebatch.graph.draws import random_outputs
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.signature.rows import join
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.compare import Gap
from rebatch.verification.faults import Difference, Fault
from rebatch.verification.trials import Trial

_DRAWS = 400
# A slow model gets fewer draws, so that all runs take about this long at the original's speed.
_MIN_DRAWS, _SECONDS = 50, 30.0
_ROWS = 3  # the number of rows whose distribution is tested
_FALSE_ALARM_RATE = 1e-9
_MAX_ELEMENTS = 256  # a larger output is sampled at even intervals
# Identical draws in two rows prove sharing only if more runs than this gave an unusual value.
_MIN_EVENTS = 20


def trials(case: Case) -> list[Trial]:
    """The batch holds each row twice, so that two rows which share one draw can be detected."""
    if case.unpinned is case.pair:
        return []
    samples = case.main.samples[: 1 if case.pair.one_row else _ROWS]
    count = _draw_count(case)
    if count < _DRAWS:
        case.note(f"The model is slow, so its distributions got {count} draws, not {_DRAWS}.")
    return [Trial.of(f"over {count} random draws", samples * (1 if case.pair.one_row else 2))]


def _draw_count(case: Case) -> int:
    effort, cost = case.effort.at_least_usual(), case.main.scenario.cost
    return effort.runs(cost, _SECONDS / (3 * _ROWS), _DRAWS, _MIN_DRAWS)


def same_distribution(case: Case, _: Check[Trial], planned: Sequence[Trial]) -> Fault | None:
    """Run both models many times, and compare the random outputs' distributions.

    A lower precision shifts a distribution, so then only unpinnable draws have theirs compared.
    """
    (trial,), pair, count = planned, case.unpinned, _draw_count(case)
    outputs = random_outputs(pair.model, pinned=False)
    distributed = outputs if case.is_exact else case.random
    rows, unbatcher = trial.steps[0][: max(trial.size // 2, 1)], pair.unbatcher()
    case.close()
    session = Session(pair.original, pair.settings)
    wanted_shapes = [session.run(row) for row in trial.steps[0]]
    names = [n for n, array in wanted_shapes[0].items() if n in outputs and array.dtype != object]

    def sample(result: Row) -> Row:
        return {n: _sample(result[n], n in unbatcher.padded) for n in names}

    original = [[sample(session.run(row)) for _ in range(count)] for row in rows]
    del session
    batched_session, feed = pair.open_batched(), join(trial.steps[0], pair.axes)
    try:
        runs = [
            [*map(sample, unbatcher.rows(batched_session.run(feed), wanted_shapes, outputs))]
            for _ in range(count)
        ]
    except (RunError, ShapeMismatch) as error:
        failed = Difference.of_error(trial, error)
        return Fault(failed.describe(), failed)
    for name in names:
        batched = [np.stack([run[k][name] for run in runs]) for k in range(trial.size)]
        for k, drawn in enumerate(batched):
            problem, wanted = "", [run[name] for run in original[k % len(rows)]]
            if any(each.shape != drawn.shape[1:] for each in wanted):
                problem = "has one shape, while the original's depends on the draws,"
            elif name in distributed:
                problem = _distribution_problem(drawn, np.stack(wanted))
            if not problem and k >= len(rows):
                problem = _independence_problem(drawn, batched[k - len(rows)])
            if problem:
                failed = Difference(trial, 0, None, Gap(name, problem=f"{problem} in row {k}"))
                return Fault(failed.describe(), failed)
    return None


def _sample(result: Array, is_padded: bool) -> Array:
    """The numbers that stand for one row's result in one run.

    The draws may decide the size of a padded output, as they do the length of a spoken sentence.
    So it is described by its values other than zero: their number, and some of them.
    """
    values = result.ravel()
    if not is_padded:
        return values[:: 1 + values.size // _MAX_ELEMENTS].astype(np.float64)
    values = values[values != 0]
    places = np.arange(_MAX_ELEMENTS) * values.size // _MAX_ELEMENTS
    some = values[places] if values.size else np.zeros(_MAX_ELEMENTS)
    return np.append(some.astype(np.float64), math.log1p(values.size))


def _distribution_problem(batched: Array, original: Array) -> str:
    """Describe how the two samples differ, or return an empty string if they do not.

    This is a two-sample Kolmogorov-Smirnov test of each element, and of all elements together.
    """
    original, batched = np.nan_to_num(original), np.nan_to_num(batched)
    centre, spread = original.mean(0), original.std(0)
    # Round both samples coarsely, because even a constant element differs in its last bits.
    unit = np.maximum(spread, 1e-3 * np.abs(original).max(initial=0) + 1e-30)
    original, batched = (np.round((side - centre) / unit, 1) for side in (original, batched))
    draws = len(original)
    limit = math.sqrt(math.log(2 * (original.shape[1] + 2) / _FALSE_ALARM_RATE) / draws)
    if not original.size:
        return ""
    # The elements of one run may depend on each other, so they are not pooled directly. Each run's
    # mean and mean square are tested instead.
    columns = [
        *zip(original.T, batched.T, strict=True),
        *(tuple(np.round((side**k).mean(1), 3) for side in (original, batched)) for k in (1, 2)),
    ]
    for a, b in columns:
        values = np.concatenate([a, b])
        left, right = (np.searchsorted(np.sort(side), values, "right") / draws for side in (a, b))
        if np.abs(left - right).max() > limit:
            return "is distributed differently from the original's"
    return ""


def _independence_problem(first: Array, second: Array) -> str:
    """Say so if the draws of two rows are correlated, or else return an empty string."""
    varies = first.std(0) * second.std(0) > 0
    first, second = first[:, varies], second[:, varies]
    if not first.size:
        return ""
    # Correlate only whether each draw is above its median, so that outliers cannot dominate.
    above = [side > np.median(side, 0) for side in (first, second)]
    expected = above[0].mean(0) * above[1].mean(0)
    excess = np.abs((above[0] & above[1]).mean(0) - expected).max()
    limit = math.sqrt(math.log(2 * first.shape[1] / _FALSE_ALARM_RATE) / (8 * len(first)))
    # That test misses rare events. Two rows with identical draws, of which many are not the usual
    # value, cannot be independent either.
    usual = np.median(first, 0)
    repeats = np.array_equal(first, second) and (first != usual).any(1).sum() > _MIN_EVENTS
    return "shares its draws with another row" if excess > limit or repeats else ""
