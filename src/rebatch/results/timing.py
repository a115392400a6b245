"""What the benchmark returns."""

from __future__ import annotations

from typing import Literal

from rebatch.results.base import Result


class Timing(Result):
    """One call timed many times. `spread` is how far the last windows' rates lay apart."""

    rows_per_s: float = 0.0
    p50_ms: float = 0.0
    p95_ms: float = 0.0
    p99_ms: float = 0.0
    samples: int = 0
    spread: float = 0.0
    settled: bool = False
    waiting: float = 0.0  # the fraction of the time that was spent waiting for a CPU


class Point(Timing):
    batch: int
    threads: int = 0
    status: Literal["ok", "out of memory"] = "ok"
    loop_rows_per_s: float = 0.0
    gain: float | None = None  # over the loop, from timings of both in turns
    peak_memory_mib: float | None = None
    peak_gpu_memory_mib: float | None = None
    eager_rows_per_s: float | None = None
    gain_over_eager: float | None = None


class Recommendation(Result):
    deadline_ms: float
    best: Point | None = None
    within_deadline: Point | None = None
    at_search_limit: bool = False  # a larger batch might have met the deadline too
    unreliable: str | None = None  # why the timings behind this advice cannot be trusted

    @property
    def points(self) -> list[Point]:
        return [point for point in (self.best, self.within_deadline) if point]


class CpuNode(Result):
    node: str
    operator: str


class CpuFallback(Result):
    """The nodes that ran on the CPU in one step on a GPU, and the copies between the two."""

    batch: int
    nodes: list[CpuNode] = []
    copies: int = 0
    copied_bytes: int = 0


class GpuUse(Result):
    name: str
    no_cuda_graph: str | None = None  # why steps are not replayed from a CUDA graph
    fallback: CpuFallback | None = None  # None outside onnxruntime, or if no batch fitted


class Benchmark(Result):
    points: list[Point] = []
    search: list[Point] = []  # the other batch sizes that were timed for the recommendation
    thread_sweep: list[Point] = []
    loop: Timing
    recommendation: Recommendation
    gpu: GpuUse | None = None
    timed_shapes: dict[str, list[int]] = {}  # of one row, for the inputs that have an open size
    notes: list[str] = []
