"""Halve a batch that fails, down to the rows that are at fault."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TypeVar

from rebatch.errors import MismatchError, RebatchError, is_fault_of_machine
from rebatch.runner.backend import StoppedError
from rebatch.runner.mapping.pace import Pace
from rebatch.runtime.faults import OutOfMemoryError

T = TypeVar("T")


def is_fault_of_row(error: RebatchError) -> bool:
    """Whether the other rows can still be run, and their results be trusted."""
    return not isinstance(error, MismatchError | StoppedError) and not is_fault_of_machine(error)


class Halving:
    """Runs batches, tells `pace` how long they take, and remembers how often rows fail."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._good = 0  # the rows that have run, halved at each bad one
        self._met_bad_row = False

    def most_rows(self) -> int:
        """A batch of this size is likely to have no bad row. Where they abound, rows run alone."""
        return max(1, self._good // 4) if self._met_bad_row else sys.maxsize

    def run(
        self, run: Callable[[slice], T], rows: slice, row_size: int
    ) -> list[tuple[slice, T | RebatchError]]:
        """Return consecutive parts of `rows`, each with its result or its error."""
        started, count = time.perf_counter(), rows.stop - rows.start
        parts: list[tuple[slice, T | RebatchError]] = []
        try:
            parts.append((rows, run(rows)))
            self._good += count
            start = rows.stop
        except RebatchError as error:
            if count == 1 or not (is_fault_of_row(error) or isinstance(error, OutOfMemoryError)):
                self._good, self._met_bad_row = self._good // 2, True
                return [(rows, error)]
            start = rows.start
        while start < rows.stop:
            stop = min(start + min((count + 1) // 2, self.most_rows()), rows.stop)
            parts += self.run(run, slice(start, stop), row_size)
            start = stop
        if not any(isinstance(outcome, RebatchError) for _, outcome in parts):
            # With the time of its halves, a size that fails without a bad row counts as slow.
            self._pace.record(count * row_size, time.perf_counter() - started)
        return parts
