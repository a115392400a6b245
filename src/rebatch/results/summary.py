"""What the pipeline records about each model, and about a whole run."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from rebatch.results.base import Result
from rebatch.results.conversion import Conversion
from rebatch.results.timing import (
    GpuUse,
    Point,
    Recommendation,
    Timing,
)
from rebatch.results.tuning import (
    Optimization,
    Tuning,
)
from rebatch.results.verification import (
    Verification,
)


class Job(Result):
    """Where and how one stage ran."""

    stage: str
    host: str
    cpu_model: str
    job_id: str | None
    cpus_granted: int
    threads: int
    providers: list[str]
    versions: dict[str, str]
    seconds: float = 0.0


class Source(Result):
    path: str
    sha256: str = ""
    bytes: int = 0
    stamps: dict[str, str] = {}  # of the model's files, to tell cheaply whether they changed
    synthetic: bool = False
    revision: str | None = None
    exported_from: str | None = None


Status = Literal["pass", "fail", "error"]


class ModelResult(Result):
    """All that the pipeline found out about one model. Each stage adds its part."""

    checkpoint: str
    name: str
    status: Status = "pass"
    cause: str | None = None
    threads: int = 0
    source: Source = Source(path="")
    published: str | None = None  # relative to the output folder
    batched_sha256: str | None = None
    conversion: Conversion | None = None
    tuning: Tuning | None = None
    optimization: Optimization | None = None
    verification: Verification | None = None
    benchmark: list[Point] = []
    search: list[Point] = []
    thread_sweep: list[Point] = []
    loop: Timing | None = None
    recommendation: Recommendation | None = None
    gpu: GpuUse | None = None
    timed_shapes: dict[str, list[int]] = {}
    notes: list[str] = []
    jobs: list[Job] = []


class ChainResult(Result):
    """A checkpoint's models, timed in turn. Despite the name, they are not wired into a chain."""

    checkpoint: str
    models: list[str]
    status: Status = "pass"
    cause: str | None = None
    points: list[Point] = []
    recommendation: Recommendation | None = None
    jobs: list[Job] = []


class Change(Result):
    """A model's throughput at one batch size, against an earlier run's."""

    checkpoint: str
    name: str
    batch: int
    before_rows_per_s: float
    after_rows_per_s: float
    noise: float
    slower: bool
    hardware_differs: str | None = None
    unreliable: str | None = None  # why one of the two runs' timings cannot be trusted


class Summary(Result):
    format: int = Field(default=1, alias="schema")
    created: str = ""
    seed: int = 0
    deadline_ms: float = 0.0
    models: list[ModelResult]
    checkpoints: list[ChainResult] = []
    baseline: str | None = None
    changes: list[Change] = []
    is_untimed: bool = False  # the benchmark was turned off
    warnings: list[str] = []

    @property
    def passed(self) -> bool:
        parts: list[ModelResult | ChainResult] = [*self.models, *self.checkpoints]
        return all(part.status == "pass" for part in parts)
