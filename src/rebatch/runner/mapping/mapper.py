"""Read rows a window at a time, run them in batches, and yield the results in order."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from rebatch.errors import RebatchError
from rebatch.runner.backend import Backend
from rebatch.runner.libraries import NUMPY
from rebatch.runner.mapping.batches import Batches, Column
from rebatch.runner.mapping.halving import Halving, is_fault_of_row
from rebatch.runner.mapping.pace import Pace
from rebatch.runner.mapping.rows import Entry, RowReader, bytes_of
from rebatch.runner.model import BatchedModel
from rebatch.runner.states import States
from rebatch.runtime.arrays import Array

WINDOW_ROWS = 1024
WINDOW_BYTES = 128 << 20  # of the rows that have been read, and of the results that wait


class Mapper:
    """Serves every `map` of one runner, so that what it has measured lasts."""

    def __init__(
        self, model: BatchedModel, backend: Backend, batch: int | None, states: States
    ) -> None:
        self._reader = RowReader(model, backend, states)
        self._batches = Batches(model, backend, batch, states)
        self._most_rows = batch
        self._pace = Pace()
        self._halving = Halving(self._pace)
        self._growth: float | None = None  # the bytes of result for each input value, lately

    def map(self, rows: Iterator[Any], window: int, returns_errors: bool) -> Iterator[Any]:
        for number, outcome in enumerate(self.outcomes(rows, window, returns_errors)):
            if isinstance(outcome, RebatchError):
                error = type(outcome)(f"Row {number}: {outcome}")
                error.__cause__ = outcome
                if not returns_errors or not is_fault_of_row(outcome):
                    raise error
                yield error
            else:
                yield outcome

    def outcomes(
        self, rows: Iterator[Any], window: int, goes_on: bool = True
    ) -> Iterator[dict[str, Any] | RebatchError]:
        """Yield each row's result or error. Without `goes_on`, a refused row ends its window."""
        ended = False
        while not ended:
            entries: deque[Entry] = deque()
            try:
                ended = self._read(rows, window, entries, goes_on)
            except Exception:  # the rows before it still get their results
                yield from self._results(entries)
                raise
            yield from self._results(entries)

    def stacked(
        self, arrays: Mapping[str, Array], count: int
    ) -> Iterator[tuple[int, dict[str, Column] | RebatchError]]:
        """Run `count` rows that agree in shapes and shared inputs, with no work for each row.

        Each array is [count, *one row's shape]. This yields consecutive parts, as their number of
        rows and their outputs or their error. The outputs keep the axes that are `squeezed`.
        """
        try:
            like = self._reader.read(0, {name: array[0, ...] for name, array in arrays.items()})
        except RebatchError as error:
            yield count, error
            return
        start, run = 0, functools.partial(self._batches.run_stacked, like, arrays)
        while start < count:
            rows = slice(start, min(count, start + self._most_of(like.size)))
            start = rows.stop
            for part, outcome in self._halving.run(run, rows, like.size):
                length = part.stop - part.start
                if not isinstance(outcome, RebatchError):
                    self._note_growth(sum(map(bytes_of, outcome.values())), length * like.size)
                yield length, outcome

    def _read(self, rows: Iterator[Any], window: int, entries: deque[Entry], goes_on: bool) -> bool:
        """Fill `entries` with the next window, and say whether the rows have ended."""
        nbytes, read, growth = 0.0, self._reader.read, self._growth
        # The very first row runs alone, which shows how large results are.
        last = 0 if growth is None else int(window) - 1
        for number, row in enumerate(rows):
            try:
                entry = read(number, row)
            except RebatchError as error:
                entry = Entry({}, NUMPY, None, None, 0, 0, error)
                last = last if goes_on else number
            entries.append(entry)
            nbytes += entry.nbytes + entry.size * (growth or 0)
            if number == last or nbytes >= WINDOW_BYTES:
                return False
        return True

    def _results(self, entries: deque[Entry]) -> Iterator[dict[str, Any] | RebatchError]:
        groups: dict[Hashable, list[Entry]] = {}
        for key, alike in itertools.groupby(entries, attrgetter("group")):
            groups.setdefault(key, []).extend(alike)
        for group in groups.values():
            if group[0].length is not None:
                group.sort(key=lambda entry: -(entry.length or 0))
        waiting = 0  # the bytes of results that wait for an earlier row
        while entries:
            entry = entries[0]
            while entry.result is None:
                group = groups[entry.group]
                if waiting < WINDOW_BYTES:
                    taken = slice(self._batch_size(group))
                else:  # no more results may wait, so the row whose turn it is runs alone
                    start = group.index(entry)
                    taken = slice(start, start + 1)
                batch = group[taken]
                del group[taken]
                self._run(batch)
                waiting += sum(map(attrgetter("result_bytes"), batch))
            waiting -= entries.popleft().result_bytes
            if isinstance(entry.result, RebatchError):
                yield entry.result
            else:
                yield self._batches.hand_over(entry.result, entry.kind)

    def _most_of(self, row_size: int) -> int:
        """The number of rows of this size that the next batch should not exceed."""
        largest = min(self._pace.largest_size(), WINDOW_BYTES / 2 / (self._growth or 1))
        count = min(max(1, int(largest // row_size)), self._halving.most_rows())
        return min(count, self._most_rows or count)

    def _batch_size(self, group: Sequence[Entry]) -> int:
        """How many of a group's rows, which are sorted with the longest first, to run next."""
        longest = group[0].size
        count = min(self._most_of(longest), len(group))
        if group[count - 1].size == longest:
            return count
        # Shorter rows join as long as all their padding costs less than another call would.
        allowance = max(0.0, self._pace.call_cost())
        for end in range(1, count):
            if (allowance := allowance - (longest - group[end].size)) < 0:
                return end
        return count

    def _run(self, batch: Sequence[Entry]) -> None:
        def run(rows: slice) -> None:
            entries = batch[rows]
            results = self._batches.run(entries)
            sizes = self._batches.result_bytes(entries, results)
            for entry, result, nbytes in zip(entries, results, sizes, strict=True):
                entry.feed.clear()
                entry.result, entry.result_bytes = result, nbytes
            self._note_growth(sum(sizes), len(entries) * entries[0].size)

        for rows, error in self._halving.run(run, slice(0, len(batch)), batch[0].size):
            if error is not None:
                for entry in batch[rows]:
                    entry.result = error

    def _note_growth(self, result_bytes: int, size: int) -> None:
        self._growth = max(result_bytes / size, 0.9 * (self._growth or 0))
