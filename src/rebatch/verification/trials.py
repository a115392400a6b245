"""Trials: the batches that the batched model is given, with the original's result for each row.

The rows come from a *pool*, which the original has been run on once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rebatch.runtime.arrays import Row
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario

Sample = tuple[Row, Row]  # a row, and the original's result for it

_MIN_ROWS = 12
# Pairs of (rows, seconds): the pool may have that many rows if the original runs them in that time.
_POOL_BUDGETS = ((384, 1.0), (1536, 0.1))
MAX_POOL_BYTES = 256 << 20
LARGE_BATCH = 101
ROWS_PER_SIZE = 24


@dataclass
class Trial:
    """One batch, or a rollout of several steps, with the results that each row must have."""

    purpose: str  # a phrase for the failure message, such as "with the rows permuted"
    # The rows of each step, as the original saw them. A plain batch has a single step.
    steps: list[list[Row]]
    # The original's results, or None for a row that is only a neighbour and is not compared.
    expected: list[list[Row | None]]
    # In a rollout, this maps each state output to the input that it feeds at the next step.
    state: dict[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.steps[0])

    @classmethod
    def of(cls, purpose: str, samples: Sequence[tuple[Row, Row | None]]) -> Trial:
        return cls(purpose, [[row for row, _ in samples]], [[result for _, result in samples]])

    def row_by_row(self) -> list[Trial]:
        """Split this trial into trials of one row each."""
        return [
            Trial(
                self.purpose,
                [[rows[k]] for rows in self.steps],
                [[results[k]] for results in self.expected],
                self.state,
            )
            for k in range(self.size)
        ]


def pool_size(pair: ModelPair, scenario: Scenario) -> int:
    """How many rows to draw: enough to reach rare branches, but fewer if they are slow or large."""
    by_time = max(
        min(rows, seconds / max(scenario.seconds_per_row, 1e-9)) for rows, seconds in _POOL_BUDGETS
    )
    by_memory = MAX_POOL_BYTES / max(scenario.row_bytes + scenario.output_bytes, 1)
    # Round down to three times a power of two, so that noise in the timing rarely changes the rows.
    affordable = max(_MIN_ROWS, 3 << int(np.log2(max(min(by_time, by_memory) / 3, 1))))
    return pair.sampler.recorded_in(scenario) or affordable


def batches(pool: Sequence[Sample], sizes: Sequence[int], rng: np.random.Generator) -> list[Trial]:
    """Make some batches of each size, which together use every row of the pool."""

    def shuffled(count: int) -> list[Sample]:
        permutations = [rng.permutation(len(pool)) for _ in range(-(-count // len(pool)))]
        return [pool[k] for k in np.concatenate(permutations)[:count]]

    size_for_all_rows = max((size for size in sizes if size <= LARGE_BATCH), default=sizes[0])
    trials = []
    for size in sizes:
        wanted = len(pool) if size == size_for_all_rows else min(ROWS_PER_SIZE, len(pool) // 8)
        rows = shuffled(size * max(1, -(-wanted // size)))
        trials += [Trial.of("", rows[k : k + size]) for k in range(0, len(rows), size)]
    return trials
