"""Read rows a window at a time, run them in batches, and yield the results in order."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from rebatch.errors import RebatchError
from rebatch.runner.mapping.batches import Batches
from rebatch.runner.mapping.pace import Pace
from rebatch.runner.mapping.rows import Job, RowReader, bytes_of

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
        nbytes = 0.0
        for number, row in enumerate(rows, first):
            try:
                jobs.append(job := self._reader.read(number, row))
            except RebatchError as error:
                raise _of_row(number, error) from error
            nbytes += job.nbytes + job.size * (self._growth or 0)
            # The very first row runs alone, which shows how large results are.
            if len(jobs) >= window or nbytes >= WINDOW_BYTES or self._growth is None:
                return False
        return True

    def _results(self, jobs: deque[Job]) -> Iterator[dict[str, Any]]:
        groups: dict[Hashable, list[Job]] = {}
        for job in jobs:
            groups.setdefault(job.group, []).append(job)
        for group in groups.values():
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
                waiting += sum(done.result_bytes for done in batch)
            if error := failures.get(job.number):
                raise _of_row(job.number, error) from error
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
        started, size = time.perf_counter(), len(batch) * max(job.size for job in batch)
        try:
            results = self._batches.run(batch)
        except RebatchError as error:
            results = []
            if len(batch) == 1:
                failures[batch[0].number] = error
                return
        if results:
            for job, result in zip(batch, results, strict=True):
                job.feed, job.result = {}, result
                job.result_bytes = sum(map(bytes_of, result.values()))
            growth = sum(job.result_bytes for job in batch) / size
            self._growth = max(growth, 0.9 * (self._growth or 0))
        else:
            for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
                if not failures or min(job.number for job in half) < min(failures):
                    self._run(half, failures)
        if not failures:  # with the time of its halves, a size that fails counts as slow
            self._pace.record(size, time.perf_counter() - started)


def _of_row(number: int, error: RebatchError) -> RebatchError:
    return type(error)(f"Row {number}: {error}")
