"""Benchmark one model, or several in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import psutil

from rebatch.benchmark.comparing import MOST_HELD_BYTES, Side, compare
from rebatch.benchmark.exclusive import own_cpus
from rebatch.benchmark.search import advise
from rebatch.benchmark.stepping import Stepper
from rebatch.benchmark.timing import confirmed, measure
from rebatch.benchmark.workload import Workload
from rebatch.files.load import load
from rebatch.progress import Progress
from rebatch.results import Benchmark, CpuFallback, GpuUse, Point, Timing
from rebatch.runtime import cuda, placement
from rebatch.runtime.faults import OutOfMemoryError
from rebatch.settings import DEFAULT_BATCH_SIZES, BenchSettings, RuntimeSettings

_LOOP = 0  # its key among the batch sizes
_COMPARING = 2  # comparing with the loop may take as long as this many points
_LARGE_BYTES = 1 << 30
_TRACED_BATCH = 2 * placement.SHAPE_ELEMENTS


class _Timer:
    """Times one step of all the workloads in turn, at one thread count."""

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
        self._sizes = settings.batch_sizes or DEFAULT_BATCH_SIZES
        self._steppers: list[Stepper] = []
        self._largest_batch = self._most_bytes = 0
        self.no_cuda_graph: str | None = None

    def point(self, batch: int, memory: bool = False) -> Point:
        self._progress(f"batch {batch}")
        try:
            timing = self._time(batch, memory)
        except (OutOfMemoryError, MemoryError):
            self._steppers = []
            return Point(batch=batch, threads=self._threads, status="out of memory")
        return Point(batch=batch, threads=self._threads, **timing.model_dump())

    def add_gains(self, points: Sequence[Point]) -> tuple[Timing, str | None]:
        """Time the points afresh, in turns with the loop. Returns its timing, and any doubt."""
        self._progress("the per-row loop")
        files = [file for each in self._workloads for file in load(each.pair.original).files]
        if sum(file.stat().st_size for file in files) > MOST_HELD_BYTES:
            self._steppers = []  # each turn then loads its own, and no two copies are held
        sizes = sorted({point.batch for point in points if point.status == "ok"})
        while True:
            sides: dict[int, Callable[[], Side]] = {_LOOP: self._loop}
            sides |= {size: partial(self._side, size) for size in sizes}
            try:
                found = compare(sides, self._seconds * _COMPARING)
                break
            except (OutOfMemoryError, MemoryError):
                if not sizes:
                    raise
                self._steppers, sizes = [], sizes[:-1]
        loop = found.timing(_LOOP)
        for point in points:
            point.loop_rows_per_s = loop.rows_per_s
            point.gain = found.ratio(point.batch, _LOOP) if point.batch in sizes else None
        return loop, found.doubt(_LOOP, "the comparison with the per-row loop")

    def _loop(self) -> Side:
        loops = [workload.loop(self._runtime) for workload in self._workloads]
        if len(loops) == 1:
            return loops[0]
        rows = math.lcm(*(loop.rows for loop in loops))
        calls = [c for loop in loops for c in [itertools.cycle(loop.calls)] * (rows // loop.rows)]
        return Side([lambda: [next(each)() for each in calls]], rows)

    def _side(self, batch: int) -> Side:
        return Side([self._step(self._steppers or self._load(), batch)], batch)

    def _load(self) -> list[Stepper]:
        alone = len(self._workloads) == 1
        return [workload.stepper(self._runtime, alone) for workload in self._workloads]

    def _step(self, steppers: Sequence[Stepper], batch: int) -> Callable[[], object]:
        pairs = zip(steppers, self._workloads, strict=True)
        steps = [stepper.step(workload.feed(batch), batch) for stepper, workload in pairs]
        return steps[0] if len(steps) == 1 else lambda: [step() for step in steps]

    def _time(self, batch: int, memory: bool) -> Timing:
        process = psutil.Process()
        # A batch that is projected to be large is first tried in a process that may be killed.
        in_child = memory or self._most_bytes * batch > self._largest_batch * _LARGE_BYTES
        if in_child:
            self._steppers = []  # their arenas never shrink, and that process needs the room
        for workload in self._workloads:
            workload.check_fit(batch, measured=in_child)
        self._steppers = self._steppers or self._load()
        before = process.memory_info().rss
        call = self._step(self._steppers, batch)
        if batch > self._largest_batch:
            self._largest_batch = batch
            self._most_bytes = max(self._most_bytes, process.memory_info().rss - before)
        self.no_cuda_graph = self._steppers[0].no_cuda_graph
        give_up_ms = math.inf if batch in self._sizes else self._deadline_ms
        return confirmed(
            lambda: measure([call], batch, self._seconds, give_up_ms=give_up_ms), self._deadline_ms
        )


def run(
    workloads: Sequence[Workload],
    settings: BenchSettings,
    progress: Progress,
    alone: Mapping[str, Sequence[Point]],
) -> Benchmark:
    """Time the configured batch sizes, and search for the ones to recommend.

    For several models in turn, `alone` has the points of each one's own benchmark, by its name.
    """
    sizes = settings.batch_sizes or DEFAULT_BATCH_SIZES
    memory, granted = settings.benchmark.memory and len(workloads) == 1, settings.granted_threads
    with own_cpus():
        timer = _Timer(workloads, settings, granted, progress)
        first = [timer.point(batch, memory) for batch in sizes]
        recommendation, timed = advise(first, timer.point, settings.deadline_ms, alone)
        points = [timed[batch] for batch in sizes]
        searched = [timed[batch] for batch in sorted(timed.keys() - set(sizes))]
        loop, doubt = timer.add_gains([*points, *recommendation.points])
        recommendation.unreliable = recommendation.unreliable or doubt
        for point in searched:
            point.loop_rows_per_s = loop.rows_per_s
        result = Benchmark(points=points, search=searched, loop=loop, recommendation=recommendation)
        no_cuda_graph = timer.no_cuda_graph
        del timer
        if settings.benchmark.thread_sweep and len(workloads) == 1:
            for threads in [1 << k for k in range(granted.bit_length()) if 1 << k < granted]:
                timer = _Timer(workloads, settings, threads, progress)
                swept = [timer.point(batch) for batch in sizes]
                _, doubt = timer.add_gains(swept)
                recommendation.unreliable = recommendation.unreliable or doubt
                result.thread_sweep += swept
                del timer
            result.thread_sweep += points
    result.timed_shapes = workloads[0].open_shapes() if len(workloads) == 1 else {}
    for point in [*points, *recommendation.points]:
        if memory and point.status == "ok":
            workloads[0].add_peaks(point)
    chosen = settings.choosing(workloads[0].pair.execution.provider)
    if len(workloads) == 1 and (number := chosen.provider.gpu) is not None:
        result.gpu = GpuUse(
            name=cuda.device_name(number),
            no_cuda_graph=no_cuda_graph,
            fallback=_fallback(workloads[0], chosen, [*points, *searched]),
        )
    return result


def _fallback(
    workload: Workload, settings: RuntimeSettings, timed: Sequence[Point]
) -> CpuFallback | None:
    if not settings.provider.in_onnxruntime or not any(point.status == "ok" for point in timed):
        return None
    too_large = [point.batch for point in timed if point.status != "ok"]
    batch = min([_TRACED_BATCH, *(max(1, size // 2) for size in too_large)])
    return placement.cpu_fallback(workload.pair.batched, settings, workload.feed(batch), batch)
