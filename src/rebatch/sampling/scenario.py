"""What all rows of one batch have in common: their sizes and their shared values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rebatch import limits
from rebatch.errors import UsageError
from rebatch.graph.cost import Cost
from rebatch.runtime.arrays import Row
from rebatch.sampling.draw import Input, Style

_MAX_SHARED_VALUES = 6


@dataclass
class Scenario:
    """The input sizes and shared values that all rows of one batch have in common."""

    inputs: list[Input]
    style: Style
    shared: Row = field(default_factory=dict)
    cost: Cost = field(default_factory=Cost)  # of one row
    scale: float = 1.0  # of the values, where they are drawn at a single one
    output_bytes: int = 0
    score: float = 0.0  # from 0 to 1, by how many of the first few rows ran
    varies: bool = True  # whether some output differed between the first few rows

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {x.name: x.shape for x in self.inputs}

    @property
    def _per_row(self) -> list[Input]:
        return [x for x in self.inputs if x.name not in self.shared]

    @property
    def has_scale(self) -> bool:
        """Whether `scale` changes the rows."""
        is_free = (x.is_float and not x.is_given.all() for x in self._per_row)
        return self.style.floats != "fractions" and any(is_free)

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in self._per_row)

    @property
    def outcomes(self) -> tuple[bytes, ...]:
        """A key that is equal for scenarios whose shared values take the same branches."""
        return _outcomes([x for x in self.inputs if x.name in self.shared], self.shared)

    def check_batch(self, batch: int) -> None:
        """Raise `UsageError` if the inputs of a batch this large would exceed the size limit."""
        if batch * self.row_bytes > limits.MAX_INPUT_BYTES:
            raise UsageError(
                f"A batch of {batch:,} takes {batch * self.row_bytes:,} bytes of input, above the "
                f"limit of {limits.MAX_INPUT_BYTES:,}. Lower the batch sizes."
            )


def _outcomes(inputs: Sequence[Input], row: Row) -> tuple[bytes, ...]:
    """The results, for one row, of the graph's comparisons of these inputs with constants."""
    return tuple(
        compare(row[x.name].ravel()[elements], numbers).tobytes()
        for x in inputs
        for compare, tests in ((np.equal, x.hint.equals), (np.greater, x.hint.thresholds))
        for elements, numbers in tests
    )


def telling_values(switches: Sequence[Input], drawn: Sequence[Row]) -> list[Row]:
    """The few of these values of shared inputs that exercise the most of the graph."""
    distinct = {repr([array.tolist() for array in row.values()]): row for row in drawn}
    # The largest come first, because a count of 0 or 1 would leave most of a loop unchecked.
    rows = sorted(
        distinct.values(),
        key=lambda row: -sum(float(a.sum()) for a in row.values() if a.dtype.kind in "iub"),
    )
    # Keep one row for each outcome of the graph's comparisons, then the smallest, then the rest.
    outcomes = {_outcomes(switches, rows[k]): k for k in reversed(range(len(rows)))}
    order = dict.fromkeys([*sorted(outcomes.values()), len(rows) - 1, *range(len(rows))])
    return [rows[k] for k in list(order)[:_MAX_SHARED_VALUES]]
