"""Plain batches of many sizes, which together hold every ordinary row."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rebatch import host, limits
from rebatch.graph import instrument
from rebatch.graph.shapes import dims_of
from rebatch.verification.case import Case, Pool
from rebatch.verification.effort import largest_batch
from rebatch.verification.trials import Sample, Trial

_LARGE, _LARGE_SECONDS = (101, 47, 23, 17, 11, 5), 20.0
_ROWS_PER_SIZE = 24
_OPTIONAL_SECONDS, _OPTIONAL_ROWS = 1.5, 8192
# Kernels and tiled variants tend to change their code path at these sizes or just past them.
_ROUND_SIZES = (32, 64, 128, 256, 100, 257, 512, 1024)
_OTHER_SIZES = (2, 3, 7)  # for all scenarios but the main one


def trials(case: Case) -> list[Trial]:
    (main, *others), rng = case.pools, case.pair.sampler.rng
    if case.saved:
        return [case.saved.trial(main.samples)]
    if case.pair.one_row:
        return [trial for pool in case.pools for trial in batches(pool.samples, [1], rng)]
    sizes = _fitting(case, main, case.only_sizes) if case.only_sizes else _sizes(case, main)
    planned = batches(main.samples, sizes, rng)
    for pool in others:
        most = max(largest_batch(pool.scenario.cost), 2)
        if case.effort.is_slow(pool.scenario.cost):
            most = min(most, max(len(pool.samples), 2))
        planned += batches(pool.samples, [size for size in _OTHER_SIZES if size <= most], rng)
    return planned


def fixed_size_trials(case: Case) -> list[Trial]:
    """A runner with a `batch` may pick other kernels, or replay its steps from a CUDA graph.

    Each size has to be compiled or recorded, so only the smallest, the largest and the user's run.
    """
    if case.pair.one_row or not case.pair.provider.fixes_shapes:
        return []
    planned = trials(case)
    sizes = [trial.size for trial in planned]
    chosen = {min(sizes), max(sizes), *(case.pair.settings.batch_sizes or ())}
    return [trial for trial in planned if trial.size in chosen]


def batches(pool: Sequence[Sample], sizes: Sequence[int], rng: np.random.Generator) -> list[Trial]:
    """Make some batches of each size, which together use every row of the pool."""

    def shuffled(count: int) -> list[Sample]:
        permutations = [rng.permutation(len(pool)) for _ in range(math.ceil(count / len(pool)))]
        return [pool[k] for k in np.concatenate(permutations)[:count]]

    size_for_all_rows = max((size for size in sizes if size <= _LARGE[0]), default=sizes[0])
    planned = []
    for size in sizes:
        wanted = len(pool) if size == size_for_all_rows else min(_ROWS_PER_SIZE, len(pool) // 8)
        rows = shuffled(size * max(1, math.ceil(wanted / size)))
        planned += [Trial.of("", rows[k : k + size]) for k in range(0, len(rows), size)]
    return planned


def _sizes(case: Case, main: Pool) -> list[int]:
    """Return 1, 2, 3, a large size, the user's sizes and, for a cheap model, many more.

    Sizes equal to the model's other dimensions are included, because a wrong broadcast can run
    without an error only there.
    """
    scenario, cost = main.scenario, main.scenario.cost
    most = min(largest_batch(cost), limits.MAX_INPUT_BYTES // max(scenario.row_bytes, 1))
    shapes = [*scenario.shapes.values(), *(array.shape for array in main.samples[0][1].values())]
    outer = sorted({size for shape in shapes for size in shape if 3 < size <= min(most, 4096)})
    case.pair.sampler.annotate(scenario.shapes)
    values = instrument.computed_values(case.pair.model).values()
    inner = {size for value in values for size in dims_of(value) or () if size and size <= 256}
    sizes = {1, 2, 3, _large_size(case, main, most), *outer[:1]}
    rows_left = case.effort.runs(cost, _OPTIONAL_SECONDS, _OPTIONAL_ROWS)
    small = (size for size in outer if size <= 512)
    for size in (*range(4, 18), *small, *_ROUND_SIZES, *sorted(inner), *range(18, 50)):
        if size not in sizes and size <= most:
            rows_left -= max(size, _ROWS_PER_SIZE)
            if rows_left >= 0:
                sizes.add(size)
    return _fitting(case, main, sorted({*sizes, *(case.pair.settings.batch_sizes or ())}))


def _large_size(case: Case, main: Pool, most: int) -> int:
    """A size above 100, or less for a model that is too large for it or too slow.

    Only a padded output counts as slow: it comes from a loop, so its batch gains nothing.
    """
    in_time = int(_LARGE_SECONDS / main.scenario.cost.seconds) if case.unbatcher.padded else most
    size = next((size for size in _LARGE if size <= min(most, max(in_time, 11))), 3)
    if size < _LARGE[0]:
        case.note(
            f"The model is {'slow' if in_time < most else 'large'}, so batch {size} was checked in "
            f"place of {_LARGE[0]}. `--batch-sizes` adds more."
        )
    return size


def _fitting(case: Case, main: Pool, sizes: Sequence[int]) -> list[int]:
    """The user's sizes may take all the memory that there is. Beyond that, Linux would kill us."""
    cost = main.scenario.cost
    most = max(3, largest_batch(cost), host.available_memory() // max(2 * cost.peak_bytes, 1))
    if skipped := [size for size in sizes if size > most]:
        case.note(f"Not checked, for lack of memory: batch {', '.join(map(str, skipped))}.")
    return [size for size in sizes if size <= most]
