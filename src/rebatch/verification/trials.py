"""Plan what the batched model is given, and record what the original makes of it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rebatch import limits
from rebatch.graph.shapes import dims_of
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import RunError, Session
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.sampler import Scenario
from rebatch.verification import instrument

Pair = tuple[Row, Row]

_FEWEST_ROWS = 12
_POOLS = ((384, 1.0), (1536, 0.1))  # so many rows, if the original runs them in so many seconds
_POOL_BYTES = 256 << 20
_SWEEP_SECONDS = 1.5
_LARGE = 101
_ROWS_A_SIZE = 24
_ROUND_SIZES = (32, 64, 128, 256, 100, 257, 512, 1024)  # at and past where kernels and tiles change


@dataclass
class Trial:
    """One batch, or a rollout of several in which `state` feeds outputs back as inputs."""

    purpose: str
    steps: list[list[Row]]  # each row as the original saw it, with its own states
    expected: list[list[Row | None]]  # None for a row that is only there as a neighbour
    state: dict[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.steps[0])

    @classmethod
    def of(cls, purpose: str, pairs: Sequence[tuple[Row, Row | None]]) -> Trial:
        return cls(purpose, [[row for row, _ in pairs]], [[result for _, result in pairs]])

    def row_by_row(self) -> list[Trial]:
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
    """Enough rows to meet rare branches, and fewer as they get slow or large."""
    by_time = max(min(most, time / max(scenario.seconds_per_row, 1e-9)) for most, time in _POOLS)
    by_memory = _POOL_BYTES / max(scenario.row_bytes + scenario.output_bytes, 1)
    # Three times a power of two, so that a little noise in the timing does not change the rows.
    affordable = max(_FEWEST_ROWS, 3 << int(np.log2(max(min(by_time, by_memory) / 3, 1))))
    return pair.sampler.recorded_rows or affordable


def sweep(pair: ModelPair, scenario: Scenario, result: Row) -> list[int]:
    """1, 2, 3, one above 100, sizes equal to other dimensions and, where cheap, many more."""
    asked = pair.settings.batch_sizes or []
    for size in asked:
        scenario.check_batch(size)
    shapes = [*(x.shape for x in scenario.inputs), *(array.shape for array in result.values())]
    others = sorted({size for shape in shapes for size in shape if size > 3})
    equal = [size for size in others if size <= 4096][:1]
    sizes = {1, 2, 3, _LARGE, *equal}
    allowance = _SWEEP_SECONDS / max(scenario.seconds_per_row, 1e-9)
    inner = {
        size
        for value in instrument.computed(pair.model).values()
        for size in dims_of(value) or ()
        if size and size <= 256
    }
    for size in (
        *range(4, 18),
        *(s for s in others if s <= 512),
        *_ROUND_SIZES,
        *sorted(inner),
        *range(18, 50),
    ):
        if size not in sizes and size * (scenario.row_bytes + scenario.output_bytes) <= _POOL_BYTES:
            allowance -= max(size, _ROWS_A_SIZE)
            sizes |= {size} if allowance >= 0 else set()
    return sorted(
        {s for s in sizes if s * scenario.row_bytes <= limits.MAX_INPUT_BYTES} | set(asked)
    )


def batches(pool: Sequence[Pair], sizes: Sequence[int], rng: np.random.Generator) -> list[Trial]:
    """Some batches of each size, which together use every row of the pool."""

    def shuffled(count: int) -> list[Pair]:
        rounds = [rng.permutation(len(pool)) for _ in range(-(-count // len(pool)))]
        return [pool[k] for k in np.concatenate(rounds)[:count]]

    covering = max((size for size in sizes if size <= _LARGE), default=sizes[0])
    trials = []
    for size in sizes:
        wanted = len(pool) if size == covering else min(_ROWS_A_SIZE, len(pool) // 8)
        rows = shuffled(size * max(1, -(-wanted // size)))
        trials += [Trial.of("", rows[k : k + size]) for k in range(0, len(rows), size)]
    return trials


def independence(original: Session, scenario: Scenario, pool: Sequence[Pair]) -> list[Trial]:
    """The same rows in another order, and one row among neighbours that change."""
    rows = list(pool[:5])
    trials = [Trial.of("", rows), Trial.of("with the rows permuted", [*rows[2:], *rows[1::-1]])]
    trials.append(Trial.of("with the other rows replaced", [rows[0], *pool[-4:]]))
    for purpose, factor in (("beside very large rows", 1e4), ("beside rows of NaN", np.nan)):
        neighbour = dict(rows[-1][0])
        with np.errstate(all="ignore"):
            for x in scenario.inputs:
                if x.name not in scenario.shared and x.free.any():
                    own = neighbour[x.name]
                    neighbour[x.name] = np.where(x.free, own * factor, own).astype(x.dtype)
        with contextlib.suppress(RunError):
            if any(neighbour[name] is not array for name, array in rows[-1][0].items()):
                result = original.run(neighbour)
                if all(array.shape == rows[0][1][name].shape for name, array in result.items()):
                    trials.append(
                        Trial.of(purpose, [(neighbour, None), *rows[:2], (neighbour, None)])
                    )
    return trials
