"""Read rows a window at a time, run them in batches, and yield the results in order."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from rebatch.errors import RebatchError
from rebatch.runner.mapping.batches import Batches
from rebatch.runner.mapping.pace import Pace
from rebatch.runner.mapping.rows import Job, RowReader

WINDOW_ROWS = 1024
WINDOW_BYTES = 128 << 20  # of the rows that have been read, and of the results that wait


class Mapper:
    """Serves every `map` of one runner, so that what it has measured lasts."""

    def __init__(self, reader: RowReader, batches: Batches, most_rows: int | None) -> None:
        self._reader, self._batches, self._most_rows = reader, batches, most_rows
        self._pace = Pace()
        self._growth: float | None = None  # the bytes of result for each input value, lately

    def map(self, rows: Iterator[Any], window: int) -> Iterator[dict[str, Any]]:
        number, ended = 0, False
        while not ended:
            jobs: deque[Job] = deque()
            try:
                ended, error = self._read(rows, number, window, jobs), None
            except Exception as raised:  # the rows before it still get their results
                error = raised
            number += len(jobs)
            yield from self._results(jobs)
            if error is not None:
                raise error

    def _read(self, rows: Iterator[Any], first: int, window: int, jobs: deque[Job]) -> bool:
        """Fill `jobs` with the next window, and say whether the rows have ended."""
        nbytes, read, growth = 0.0, self._reader.read, self._growth
        # The very first row runs alone, which shows how large results are.
        last = first if growth is None else first + int(window) - 1
        for number, row in enumerate(rows, first):
            try:
                jobs.append(job := read(number, row))
            except RebatchError as error:
                raise _of_row(number, error) from error
            nbytes += job.nbytes + job.size * (growth or 0)
            if number == last or nbytes >= WINDOW_BYTES:
                return False
        return True

    def _results(self, jobs: deque[Job]) -> Iterator[dict[str, Any]]:
        groups: dict[Hashable, list[Job]] = {}
        for key, alike in itertools.groupby(jobs, attrgetter("group")):
            groups.setdefault(key, []).extend(alike)
        for group in groups.values():
            if group[0].length is not None:
                group.sort(key=lambda job: -(job.length or 0))
        failures: dict[int, RebatchError] = {}
        waiting = 0  # the bytes of results that wait for an earlier row
        while jobs:
            job = jobs[0]
            while job.result is None and job.number not in failures:
                group = groups[job.group]
                start = 0 if waiting < WINDOW_BYTES else group.index(job)
                end = self._batch_size(group) if waiting < WINDOW_BYTES else start + 1
                batch, group[start:end] = group[start:end], []
                self._run(batch, failures)
                waiting += sum(map(attrgetter("result_bytes"), batch))
            if job.result is None:
                raise _of_row(job.number, failures[job.number]) from failures[job.number]
            waiting -= job.result_bytes
            yield self._batches.hand_over(jobs.popleft())

    def _batch_size(self, group: Sequence[Job]) -> int:
        """How many of a group's rows, which are sorted with the longest first, to run next."""
        largest = min(self._pace.largest_size(), WINDOW_BYTES / 2 / (self._growth or 1))
        longest = group[0].size
        count = min(max(1, int(largest // longest)), len(group), self._most_rows or len(group))
        if group[count - 1].size == longest:
            return count
        # Shorter rows join as long as all their padding costs less than another call would.
        allowance = max(0.0, self._pace.call_cost())
        for end in range(1, count):
            if (allowance := allowance - (longest - group[end].size)) < 0:
                return end
        return count

    def _run(self, batch: Sequence[Job], failures: dict[int, RebatchError]) -> None:
        """A batch that fails is halved, down to the first row that is at fault, if there is one."""
        started, size = time.perf_counter(), len(batch) * max(map(attrgetter("size"), batch))
        try:
            results = self._batches.run(batch)
        except RebatchError as error:
            results = []
            if len(batch) == 1:
                failures[batch[0].number] = error
                return
        if results:
            sizes = self._batches.result_bytes(batch, results)
            for job, result, nbytes in zip(batch, results, sizes, strict=True):
                job.feed.clear()
                job.result, job.result_bytes = result, nbytes
            self._growth = max(sum(sizes) / size, 0.9 * (self._growth or 0))
        else:
            for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
                if not failures or min(job.number for job in half) < min(failures):
                    self._run(half, failures)
        if not failures:  # with the time of its halves, a size that fails counts as slow
            self._pace.record(size, time.perf_counter() - started)


def _of_row(number: int, error: RebatchError) -> RebatchError:
    return type(error)(f"Row {number}: {error}")
