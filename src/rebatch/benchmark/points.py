"""Benchmark one model, or several that run one after another."""

from __future__ import annotations

from collections.abc import Sequence

import psutil

from rebatch.benchmark import search
from rebatch.benchmark.exclusive import own_cpus
from rebatch.benchmark.timing import confirmed, measure
from rebatch.benchmark.workload import Workload
from rebatch.progress import Progress, silent
from rebatch.results import Benchmark, Point, Timing
from rebatch.runtime.session import OutOfMemoryError, Session
from rebatch.settings import DEFAULT_BATCH_SIZES, BenchSettings, RuntimeSettings

_LARGE_BYTES = 1 << 30


class _Timer:
    """Times the workloads as one call, at one thread count."""

    def __init__(
        self,
        workloads: Sequence[Workload],
        settings: BenchSettings,
        threads: int,
        progress: Progress,
    ) -> None:
        self._workloads, self._threads, self._progress = workloads, threads, progress
        self._runtime = settings.part(RuntimeSettings, threads=threads)
        self._seconds, self._deadline_ms = settings.benchmark.seconds, settings.deadline_ms
        loops = [workload.time_loop(self._runtime, self._seconds) for workload in workloads]
        self.loop = (
            loops[0]
            if len(loops) == 1
            else Timing(rows_per_s=1 / sum(1 / t.rows_per_s for t in loops))
        )
        self._sessions: list[Session] = []
        self._largest = self._grown = 0

    def point(self, batch: int, memory: bool = False) -> Point:
        self._progress(f"batch {batch}")
        try:
            timing = self._time(batch, memory)
        except (OutOfMemoryError, MemoryError):
            self._sessions = []
            return Point(
                batch=batch,
                threads=self._threads,
                status="out of memory",
                loop_rows_per_s=self.loop.rows_per_s,
            )
        peak = self._workloads[0].peaks.get(batch) if memory else None
        return Point(
            batch=batch,
            threads=self._threads,
            loop_rows_per_s=self.loop.rows_per_s,
            gain=timing.rows_per_s / self.loop.rows_per_s,
            peak_memory_mib=None if peak is None else peak / 2**20,
            **timing.model_dump(),
        )

    def _time(self, batch: int, memory: bool) -> Timing:
        process = psutil.Process()
        # A batch that is projected to be large is first tried in a process that may be killed.
        apart = memory or self._grown * batch > self._largest * _LARGE_BYTES
        if apart:
            self._sessions = []  # their arenas never shrink, and that process needs the room
        for workload in self._workloads:
            workload.check_fit(batch, measured=apart)
        self._sessions = self._sessions or [
            Session(w.pair.batched, self._runtime, alone=len(self._workloads) == 1)
            for w in self._workloads
        ]
        feeds = [workload.feed(batch) for workload in self._workloads]
        before = process.memory_info().rss
        for session, feed in zip(self._sessions, feeds, strict=True):
            session.run(feed)  # the bare call below would not tell a lack of memory from a fault
        if batch > self._largest:
            self._largest, self._grown = batch, max(self._grown, process.memory_info().rss - before)
        calls = [session.bind(feed) for session, feed in zip(self._sessions, feeds, strict=True)]
        call = calls[0] if len(calls) == 1 else lambda: [one() for one in calls]
        return confirmed(lambda: measure([call], batch, self._seconds), self._deadline_ms)


def run(
    workloads: Sequence[Workload],
    settings: BenchSettings,
    progress: Progress = silent,
) -> Benchmark:
    """Time the configured batch sizes, and search for the ones to recommend."""
    sizes = settings.batch_sizes or DEFAULT_BATCH_SIZES
    memory, granted = settings.benchmark.memory and len(workloads) == 1, settings.granted_threads
    with own_cpus():
        timer = _Timer(workloads, settings, granted, progress)
        points = [timer.point(batch, memory) for batch in sizes]
        recommendation, searched = search.recommend(points, timer.point, settings.deadline_ms)
        result = Benchmark(
            points=points, search=searched, loop=timer.loop, recommendation=recommendation
        )
        del timer
        if settings.benchmark.thread_sweep and len(workloads) == 1:
            for threads in [1 << k for k in range(granted.bit_length()) if 1 << k < granted]:
                timer = _Timer(workloads, settings, threads, progress)
                result.thread_sweep += [timer.point(batch) for batch in sizes]
                del timer
            result.thread_sweep += points
    for point in recommendation.points if memory else ():
        workloads[0].check_fit(point.batch, measured=True)
        point.peak_memory_mib = workloads[0].peaks[point.batch] / 2**20
    return result
