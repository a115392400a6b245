"""Batches with *extreme* rows: those with huge, tiny or non-finite values, or of unusual sizes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import ml_dtypes
import numpy as np

from rebatch.graph.dependence import content_operands
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import OutOfMemoryError, RunError
from rebatch.sampling.extremes import WEIGHTS, Extremes, Kind
from rebatch.sampling.hazards import box_limits, find_hazards
from rebatch.sampling.scenario import Scenario
from rebatch.sampling.sizes import Shapes
from rebatch.verification.case import Case
from rebatch.verification.compare import same_shapes
from rebatch.verification.effort import KEPT_BYTES, largest_batch
from rebatch.verification.probes.boxes import BoxScreen
from rebatch.verification.trials import Sample, Trial

# The fewest and the most rows of one kind. Between them, the number follows the size of the pool.
_MIN_ROWS, _MAX_ROWS = 3, 30
_POOL_ROWS_PER_ROW = 24
_EXTREME_ROWS_PER_BATCH = 9
_ROWS_PER_SHAPE = 3
# Other sizes may make a row this many times as large, and this slow.
_MAX_GROWTH, _MAX_SECONDS_PER_ROW = 64, 0.5


def trials(case: Case) -> list[Trial]:
    planner = _Planner(case)
    planned = [t for pool in case.branches for t in planner.plan(pool.scenario, pool.samples)]
    case.other_rows += [row for trial in planned for row in trial.steps[0]]
    return runnable(case, planned)


def runnable(case: Case, planned: Sequence[Trial]) -> list[Trial]:
    """Leave out the trials with inputs that the runner refuses, and so cannot get wrong."""
    provider = case.pair.provider
    kept = [
        trial
        for trial in planned
        if not any(provider.refuses(array) for row in trial.steps[0] for array in row.values())
    ]
    if len(kept) < len(planned):
        case.note(f"{provider.refused} were not tried. {provider.title}'s runner refuses them.")
    return kept


class _Planner:
    """Runs the original on rows far from the ordinary ones, and drops those that it rejects."""

    def __init__(self, case: Case) -> None:
        self._case, self._pair, pair = case, case.pair, case.pair
        pair.sampler.annotate(case.main.scenario.shapes)
        limits = box_limits(pair.model.graph)
        self._screen = BoxScreen(pair, limits) if limits else None
        self._hazards = find_hazards(pair.model.graph, limits)
        self._bytes_left = 2 * KEPT_BYTES  # for the rows of other sizes

    def plan(self, scenario: Scenario, pool: Sequence[Sample]) -> list[Trial]:
        """`pool` holds the scenario's ordinary rows."""
        planned = [*self._extreme_values(scenario, pool), *self._other_sizes(scenario, pool)]
        if not self._pair.one_row:
            planned += self._huge_neighbours(scenario, pool)
        return [part for trial in planned for part in self._case.as_run(trial)]

    def _extreme_values(self, scenario: Scenario, pool: Sequence[Sample]) -> Iterator[Trial]:
        """A batch has one kind of extreme row, between ordinary rows that it must not affect."""
        sampler, ordinary = self._pair.sampler, [row for row, _ in pool]
        count = min(max(len(pool) // _POOL_ROWS_PER_ROW, _MIN_ROWS), _MAX_ROWS)
        drawn = sampler.drawn_inputs(scenario)
        sampler.annotate(scenario.shapes)
        if self._case.effort.is_slow(scenario.cost):  # spare the rows that change no result
            graph = self._pair.model.graph
            read = [*graph.outputs, *(value for node in graph for value in content_operands(node))]
            drawn = [x for x in drawn if any(value.name == x.name for value in read)]
        own = [x for x in drawn if x.name not in scenario.shared]
        extremes = Extremes(own, self._pair.model.graph, self._hazards, sampler.rng)
        for kind in extremes.kinds:
            rows = extremes.rows(kind, ordinary, self._row_count(kind, count))
            samples = self._accepted(rows, pool)
            size = min(_EXTREME_ROWS_PER_BATCH, max(largest_batch(scenario.cost) - 1, 1))
            for start in range(0, len(samples), size):
                first, *rest = samples[start : start + size]
                healthy = pool[int(sampler.rng.integers(len(pool)))]
                yield Trial.of(kind.purpose, [first, healthy, *rest])
        # All rows of a batch have the same value of a shared input, so each value needs a batch.
        shared = [x for x in drawn if x.name in scenario.shared]
        extremes = Extremes(shared, self._pair.model.graph, self._hazards, sampler.rng)
        for kind in extremes.kinds:
            for row in extremes.rows(kind, ordinary, self._row_count(kind, min(count, 4))):
                other = ordinary[0] | {name: row[name] for name in scenario.shared}
                if samples := self._accepted([row, other], pool):
                    yield Trial.of(kind.purpose, samples)

    @staticmethod
    def _row_count(kind: Kind, count: int) -> int:
        """Enough for each input to be changed on its own, unless there are very many."""
        return max(count * WEIGHTS.get(kind.purpose, 1), min(len(kind.changes) + 1, 4 * count))

    def _huge_neighbours(self, scenario: Scenario, pool: Sequence[Sample]) -> Iterator[Trial]:
        """Put ordinary rows beside the largest finite numbers.

        The neighbour is not compared, since any sum of such numbers overflows.
        """
        neighbour = dict(pool[-1][0])
        for x in self._pair.sampler.drawn_inputs(scenario):
            is_own_float = x.is_float and x.name not in scenario.shared
            if is_own_float and self._hazards.allow_any_value(x.name):
                largest = np.array(ml_dtypes.finfo(x.dtype).max, x.dtype)
                huge = np.where(np.indices(x.shape).sum(0) % 2, -largest, largest)
                fixed = x.is_given | x.hint.is_integer.reshape(x.shape)
                neighbour[x.name] = np.where(fixed, neighbour[x.name], huge)
        is_changed = any(not np.array_equal(neighbour[n], a) for n, a in pool[-1][0].items())
        if is_changed and self._accepted([neighbour], pool):
            yield Trial.of("beside the largest numbers", [(neighbour, None), *pool[:2]])

    def _other_sizes(self, scenario: Scenario, pool: Sequence[Sample]) -> Iterator[Trial]:
        sampler = self._pair.sampler
        seen = [scenario.shapes]
        count = _ROWS_PER_SHAPE - self._case.effort.is_slow(scenario.cost)
        for alternatives in sampler.size_variations(scenario):
            for shapes in alternatives:
                if shapes in seen or not self._is_affordable(scenario, shapes):
                    continue
                seen.append(shapes)
                rows = sampler.draw(sampler.resized(scenario, shapes), count, mixed_scales=False)
                if (first := self._run(rows[0])) is None:
                    continue
                # An output that loses an axis of size 1 has no place in the batched model's.
                if not _same_ranks(first, pool[0][1]):
                    continue
                self._bytes_left -= _ROWS_PER_SHAPE * sampler.cost(shapes).row_bytes
                samples = [(rows[0], first)]
                samples += self._accepted(rows[1:], pool if _is_ragged(pool) else samples)
                changed = (f"{n!r} {list(s)}" for n, s in shapes.items() if s != seen[0][n])
                yield Trial.of(f"with rows of the shape {', '.join(changed)}", samples)
                break

    def _is_affordable(self, scenario: Scenario, shapes: Shapes) -> bool:
        inputs = scenario.inputs
        growth = max(math.prod(shapes[x.name]) / max(math.prod(x.shape), 1) for x in inputs)
        if growth > _MAX_GROWTH or any(0 in x.shape and x.shape != shapes[x.name] for x in inputs):
            return False
        cost = self._pair.sampler.most_cost(shapes) if growth > 1 else scenario.cost
        if growth > 1 and cost.seconds > _MAX_SECONDS_PER_ROW:
            return False
        fits = _ROWS_PER_SHAPE * cost.row_bytes <= self._bytes_left
        if not fits or (growth > 1 and largest_batch(cost) < _ROWS_PER_SHAPE):
            self._case.note("Some long rows were not tried, or were shortened, to save memory.")
            return False
        return True

    def _accepted(self, rows: Iterable[Row], pool: Sequence[Sample]) -> list[Sample]:
        results = ((row, self._run(row)) for row in rows)
        return [(row, r) for row, r in results if r is not None and _fits(r, pool)]

    def _run(self, row: Row) -> Row | None:
        with contextlib.suppress(RunError, OutOfMemoryError):
            if self._screen is None or self._screen.is_safe(row):
                return self._case.original().run(row)
        return None


def _fits(result: Row, pool: Sequence[Sample]) -> bool:
    """Whether a result can stand in one batch with those of the pool."""
    usual = pool[0][1]
    return same_shapes(result, usual) or (_is_ragged(pool) and _same_ranks(result, usual))


def _is_ragged(pool: Sequence[Sample]) -> bool:
    return not all(same_shapes(result, pool[0][1]) for _, result in pool)


def _same_ranks(first: Row, second: Row) -> bool:
    return all(array.ndim == second[name].ndim for name, array in first.items())
