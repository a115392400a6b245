"""Draw the *typical* rows on which an error budget is judged, and run the original on them.

They are the user's recorded rows or, without those, rows of the usual size: standard normal
wherever the graph and the settings allow. The error of a lower precision depends on the size of the
values, so the scaled and extreme rows of other checks would say little about real use.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rebatch.errors import ModelError
from rebatch.graph import draws, queries
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import RunError, Session
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.transforms.precision.layers import find_layers
from rebatch.verification import rollout
from rebatch.verification.trials import Sample, Trial

Use = Literal["search", "verdict"]

# If none of this many rows is over a budget, then at 95 % confidence 99 % of all rows are within.
ENOUGH_ROWS = 300
# The first of these counts that the original is estimated to run in the time given for each use.
_ROW_COUNTS = (4096, 2048, 1024, 512)
_SECONDS = {"search": 5.0, "verdict": 10.0}
_MOST_SECONDS, _MOST_BYTES, _FEWEST_ROWS = 60.0, 1 << 30, 16
_BATCH, _BATCH_BYTES = 64, 64 << 20
_FEWEST_ROLLOUTS = 4


@dataclass
class Group:
    """Trials whose rows are judged together. A budget has to hold in every group."""

    trials: list[Trial]
    scenario: Scenario | None = None


def draw(pair: ModelPair, original: Session, use: Use) -> list[Group]:
    """Draw a group for each branch and shape, and another of rollouts if the model has a state.

    The two uses draw different rows from one seed. Of recorded rows the search gets one half. The
    verdict has a group with the other half, and one with all, so that no recorded row is left out.
    """
    sampler = copy.copy(pair.sampler)
    sampler.rng = np.random.default_rng([pair.settings.seed, 1 if use == "search" else 2])
    pair = dataclasses.replace(pair, sampler=sampler)
    # Recorded rows of all shapes are judged together, since one shape may have very few.
    distinct: dict[object, dict[object, Scenario]] = {}
    for scenario in sampler.scenarios(original):
        shapes = tuple(x.shape for x in scenario.inputs)
        is_mixed = sampler.recorded_in(scenario) < sampler.recorded_rows
        key = scenario.outcomes, is_mixed or shapes
        distinct.setdefault(key, {}).setdefault(shapes, scenario)
    groups = []
    estimate = _estimated_seconds(pair)
    for k, by_shape in enumerate(distinct.values()):
        timed, *_ = sizes = list(by_shape.values())
        scenario = dataclasses.replace(timed, seconds_per_row=estimate)
        count = _row_count(scenario, timed.seconds_per_row, use, share=1 / 4 if k else 1)
        if sampler.recorded_rows:
            pool, seen = _recorded(pair, original, sizes, use, count)
        else:
            pool, seen = sampler.valid_rows(original, scenario, count, mixed_scales=False), []
        batches = _batches(pair, scenario, pool)
        groups.append(Group(batches, scenario))
        if seen:
            groups.append(Group([*batches, *_batches(pair, scenario, seen)], scenario))
        if rollouts := list(_rollouts(pair, original, scenario, _by_shape(pool)[0], count)):
            groups.append(Group(rollouts, scenario))
    return groups


def accepted(original: Session, rows: Sequence[Row]) -> list[Sample]:
    """The rows that the original runs on, each with its result."""
    samples = []
    for row in rows:
        with contextlib.suppress(RunError):
            samples.append((row, original.run(row)))
    return samples


def _estimated_seconds(pair: ModelPair) -> float:
    """The time of one row on a usual core, going by the graph alone.

    A timing would give another run other rows, and a file at its budget's edge another verdict.
    """
    layers, nodes = find_layers(pair.model), sum(1 for _ in queries.nested(pair.model.graph))
    in_layers = sum(layer.weight_bytes / 2e10 + layer.multiply_adds / 4e10 for layer in layers)
    return in_layers + 1e-6 * (10 + nodes)


def _row_count(scenario: Scenario, timed: float, use: Use, share: float) -> int:
    """`timed` is the measured time of a row, which counts only where it would be far too slow."""
    seconds = scenario.seconds_per_row
    fitting = (n for n in _ROW_COUNTS if n * seconds <= _SECONDS[use] and n * timed < _MOST_SECONDS)
    wanted = next(fitting, 0)
    possible = min(
        _MOST_SECONDS / max(timed, 1e-9),
        _MOST_BYTES / max(scenario.row_bytes + scenario.output_bytes, 1),
    )
    return max(int(min(max(wanted * share, ENOUGH_ROWS), possible * share)), _FEWEST_ROWS)


def _recorded(
    pair: ModelPair, original: Session, scenarios: Sequence[Scenario], use: Use, count: int
) -> tuple[list[Sample], list[Sample]]:
    """The recorded rows for this use and, for the verdict, those that the search may have seen."""
    # The halves do not depend on the seed, so that no later verification gets the search's half.
    sampler = copy.copy(pair.sampler)
    sampler.rng = np.random.default_rng(0)
    rows = [
        row
        for scenario in scenarios
        for row in sampler.draw(scenario, sampler.recorded_in(scenario), mixed_scales=False)
    ]
    if len(scenarios) > 1:  # the first row of `fresh` keeps the main scenario's shapes
        fresh = rows[::2]
        searched = [rows[2 * k + 1] for k in sampler.rng.permutation(len(rows) // 2)]
    else:
        searched, fresh = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    if use == "search":
        pool, seen = accepted(original, searched[:count]) or accepted(original, fresh[:count]), []
    else:
        pool, seen = accepted(original, fresh), accepted(original, searched)
    if not pool and not seen:
        raise ModelError(f"{original.label} rejects every recorded row that was tried.")
    return (pool, seen) if pool else (seen, [])


def _batches(pair: ModelPair, scenario: Scenario, pool: Sequence[Sample]) -> list[Trial]:
    fitting = _BATCH_BYTES // max(scenario.row_bytes + scenario.output_bytes, 1)
    size = 1 if pair.one_row else min(_BATCH, max(fitting, 2))
    return [
        Trial.of("", alike[k : k + size])
        for alike in _by_shape(pool)
        for k in range(0, len(alike), size)
    ]


def _by_shape(pool: Sequence[Sample]) -> list[list[Sample]]:
    groups: dict[object, list[Sample]] = {}
    for row, result in pool:
        groups.setdefault(tuple(array.shape for array in row.values()), []).append((row, result))
    return list(groups.values())


def _rollouts(
    pair: ModelPair, original: Session, scenario: Scenario, pool: Sequence[Sample], rows: int
) -> Iterator[Trial]:
    """Yield rollouts until they hold this many rows. Verification says why there may be none."""
    state = rollout.find_state(pair, original, pool).pairs
    if not state or draws.random_outputs(pair.model, pinned=True) & set(state):
        return
    # The steps of one stream resemble each other, so a cheap model gets more streams.
    fewest = _FEWEST_ROLLOUTS if rows > ENOUGH_ROWS else 1
    with contextlib.suppress(RunError):
        while rows > 0 or fewest > 0:
            trial = rollout.plan(pair, original, scenario, pool, state)
            yield from trial.row_by_row() if pair.one_row else [trial]
            rows, fewest = rows - trial.size * len(trial.steps), fewest - 1
