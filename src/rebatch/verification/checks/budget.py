"""The *typical* rows on which an error budget is judged.

They are the user's recorded rows or, without those, normal values at several scales, because the
error of a lower precision depends on the size of the values.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from rebatch.errors import ModelError
from rebatch.results import Verification
from rebatch.runtime.faults import RunError
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.sampler import Sampler
from rebatch.sampling.scenario import Scenario
from rebatch.verification.case import Case, Pool, with_fixed_draws
from rebatch.verification.checks import rollouts
from rebatch.verification.effort import KEPT_BYTES, largest_batch, rows_to_keep
from rebatch.verification.measures.meter import ENOUGH_ROWS, ZEROS, ErrorMeter
from rebatch.verification.trials import Sample, Trial, accepted

Use = Literal["search", "verdict"]

SCALES = (1.0, 0.1, 0.3, 3.0)
_SECONDS = {"search": 5.0, "verdict": 10.0}
_MOST_ROWS, _MOST_SECONDS, _FEWEST_ROWS = 4096, 60.0, 16
_BATCH = 64
_FEWEST_ROLLOUTS = 4


def trials(case: Case) -> list[Trial]:
    """A replay judges its row, unless that was saved for depending on its batch."""
    if not case.pair.settings.has_budget or case.only_sizes or not case.is_exact:
        return []
    if case.saved:
        return [replace(case.saved.trial(case.main.samples), groups=("saved rows",))]
    return typical(case, "verdict")


def meter_for(pair: ModelPair, use: Use, scratch: Path) -> ErrorMeter:
    """For measuring other files than the pair's. A random model is copied into `scratch`."""
    scratch.mkdir(exist_ok=True)
    pinned, unpinned = with_fixed_draws(pair, scratch)
    case = Case(pinned, Verification(), unpinned, str(pair.original))
    meter = ErrorMeter(case, typical(case, use))
    case.close()
    return meter


def typical(case: Case, use: Use) -> list[Trial]:
    """Draw a group for each scale, branch and shape, and another of rollouts if there is a state.

    The two uses draw different rows from one seed. Of recorded rows the search gets one half. The
    verdict has a group with the other half, and one with all, so that no recorded row is left out.
    """
    sampler = copy.copy(case.pair.sampler)
    sampler.rng = np.random.default_rng([case.pair.settings.seed, 1 if use == "search" else 2])
    # Recorded rows of all shapes are judged together, since one shape may have very few.
    distinct: dict[object, dict[object, Scenario]] = {}
    for scenario in sampler.scenarios(case.original()):
        shapes = tuple(scenario.shapes.values())
        is_mixed = sampler.recorded_in(scenario) < sampler.recorded_rows
        by_shape = distinct.setdefault((scenario.outcomes, is_mixed or shapes), {})
        by_shape.setdefault(shapes, scenario)
    planned: list[Trial] = []
    for number, by_shape in enumerate(distinct.values()):
        first, *_ = sizes = list(by_shape.values())
        scales = SCALES if not sampler.recorded_rows and first.has_scale else (1.0,)
        for scale in scales:
            # All other scenarios together get a quarter as many rows as the main one.
            fraction = 1 / len(scales) / (4 * (len(distinct) - 1) if number else 1)
            scenario, count = replace(first, scale=scale), _row_count(case, first, use, fraction)
            name = f"rows of the scale {scale:g}" if len(scales) > 1 else "rows"
            name += f" in scenario {number + 1}" if number else ""
            if sampler.recorded_rows:
                fresh, seen = _recorded(case, sampler, sizes, use, count)
            else:
                fresh = sampler.valid_rows(case.original(), scenario, count, mixed_scales=False)
                seen = []
            with_seen = (f"recorded {name}",) if seen else ()
            planned += _batches(case, scenario, fresh, (name, *with_seen))
            planned += _batches(case, scenario, seen, with_seen)
            pool = Pool(scenario, _by_shape(fresh)[0])
            planned += _rollouts(case, pool, count, fraction, f"steps of rollouts on {name}")
            if use == "verdict" and not number and scale == 1:
                planned += _batches(case, scenario, _zeros(case, pool), (ZEROS,))
    return planned


def _row_count(case: Case, scenario: Scenario, use: Use, fraction: float) -> int:
    cost = scenario.cost
    in_time = case.effort.runs(cost, fraction * _SECONDS[use], fraction * _MOST_ROWS)
    possible = min(fraction * _MOST_SECONDS / cost.seconds, rows_to_keep(cost, 2 * fraction))
    return max(int(min(max(in_time, ENOUGH_ROWS), possible)), _FEWEST_ROWS)


def _zeros(case: Case, pool: Pool) -> list[Sample]:
    """A scale taken from a row of zeros is zero, and such rows are common after a reset."""
    row = dict(pool.samples[0][0])
    for x in pool.scenario.inputs:
        if x.name not in pool.scenario.shared and x.shape == row[x.name].shape and x.is_float:
            row[x.name] = np.where(x.unconstrained, 0, row[x.name]).astype(x.dtype)
    return accepted(case.original(), [row])


def _recorded(
    case: Case, sampler: Sampler, scenarios: Sequence[Scenario], use: Use, count: int
) -> tuple[list[Sample], list[Sample]]:
    """The recorded rows for this use and, for the verdict, those that the search may have seen."""
    # The halves do not depend on the seed, so that no later verification gets the search's half.
    sampler = copy.copy(sampler)
    sampler.rng = np.random.default_rng(0)
    rows = [row for s in scenarios for row in sampler.draw(s, sampler.recorded_in(s), False)]
    if len(scenarios) > 1:  # the first row of `fresh` keeps the main scenario's shapes
        fresh = rows[::2]
        searched = [rows[2 * k + 1] for k in sampler.rng.permutation(len(rows) // 2)]
    else:
        searched, fresh = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    original = case.original()
    if use == "search":
        pool, seen = accepted(original, searched[:count]) or accepted(original, fresh[:count]), []
    else:
        pool, seen = accepted(original, fresh), accepted(original, searched)
    if not pool and not seen:
        raise ModelError(f"{original.label} rejects every recorded row that was tried.")
    return (pool, seen) if pool else (seen, [])


def _batches(
    case: Case, scenario: Scenario, samples: Sequence[Sample], groups: tuple[str, ...]
) -> list[Trial]:
    size = 1 if case.pair.one_row else min(_BATCH, max(largest_batch(scenario.cost), 2))
    return [
        replace(Trial.of("", alike[k : k + size]), groups=groups)
        for alike in _by_shape(samples)
        for k in range(0, len(alike), size)
    ]


def _by_shape(samples: Sequence[Sample]) -> list[list[Sample]]:
    groups: dict[object, list[Sample]] = {}
    for row, result in samples:
        groups.setdefault(tuple(array.shape for array in row.values()), []).append((row, result))
    return list(groups.values())


def _rollouts(case: Case, pool: Pool, rows: int, fraction: float, group: str) -> Iterator[Trial]:
    """Yield rollouts until they hold this many rows. Their own check says why there may be none."""
    state = rollouts.find_states(case, pool).pairs
    if not state or case.random & set(state):
        return
    # The steps of one stream resemble each other, so a cheap model gets more streams.
    fewest = _FEWEST_ROLLOUTS if rows > ENOUGH_ROWS else 1
    with contextlib.suppress(RunError):
        for number in itertools.count(1):
            trial = rollouts.plan(case, pool, state, int(fraction * KEPT_BYTES / fewest))
            trial.groups, rows = (group,), rows - trial.size * len(trial.steps)
            yield from case.as_run(trial)
            if rows <= 0 and number >= fewest:
                return
