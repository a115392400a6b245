"""What the pipeline records about each model, and about a whole run."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from rebatch.results.base import Result
from rebatch.results.conversion import Conversion
from rebatch.results.timing import GpuUse, Point, Recommendation, Timing
from rebatch.results.tuning import Optimization, Tuning
from rebatch.results.verification import Verification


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


class Drift(Result):
    """How far a model's outputs are from its predecessor's, on the same rows."""

    predecessor: str = Field(alias="from")
    location: str = ""  # of the predecessor, as the config gives it
    error: float  # measured as an error budget's is, in the output that moved most
    output: str = ""  # that output
    flips: float | None = None  # the largest fraction of a discrete output's values that changed
    rows: int = 0
    recorded: bool = False  # whether those are the user's recorded rows


class LastGood(Result):
    """A published file that stays, because the source that replaced its own did not pass."""

    path: str  # relative to the output folder
    source: Source  # the earlier one, from which it was made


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
    last_good: LastGood | None = None
    batched_sha256: str | None = None
    drift: Drift | None = None
    conversion: Conversion | None = None
    tuning: Tuning | None = None
    optimization: Optimization | None = None
    verification: Verification | None = None
    timings_from: str | None = None  # the model of its series that was timed in its place
    timed_by: Job | None = None  # that model's benchmark job
    benchmark: list[Point] = []
    search: list[Point] = []
    thread_sweep: list[Point] = []
    loop: Timing | None = None
    recommendation: Recommendation | None = None
    gpu: GpuUse | None = None
    timed_shapes: dict[str, list[int]] = {}
    notes: list[str] = []
    jobs: list[Job] = []

    @property
    def label(self) -> str:
        return f"{self.checkpoint}/{self.name}"

    @property
    def timing_job(self) -> Job | None:
        return self.timed_by or next((job for job in self.jobs if job.stage == "benchmark"), None)


class NodeTimings(Result):
    """The timings of a series on one kind of node."""

    node: str  # the queue and the resource request, or the CPU of a run without a scheduler
    model: str  # the one that was timed
    job: Job
    variant: str | None = None  # the one that tuning kept
    points: list[Point]
    recommendation: Recommendation
    gpu: GpuUse | None = None


class Series(Result):
    """The models of one checkpoint entry that differ only in the values of their weights."""

    entry: str  # the name of the checkpoint, or the glob
    models: list[str]  # the `label` of each, in natural order
    nodes: list[NodeTimings] = []  # this run's kind of node, and then those of earlier runs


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


class NotCompared(Result):
    """A model whose throughput could not be compared with the baseline's."""

    checkpoint: str
    name: str
    reason: str


class Summary(Result):
    format: int = Field(default=1, alias="schema")
    created: str = ""
    seed: int = 0
    deadline_ms: float = 0.0
    models: list[ModelResult]
    checkpoints: list[ChainResult] = []
    series: list[Series] = []  # those with several models, or with timings of several nodes
    max_drift: float | None = None
    baseline: str | None = None
    changes: list[Change] = []
    not_compared: list[NotCompared] = []
    is_untimed: bool = False  # the benchmark was turned off
    warnings: list[str] = []

    @property
    def passed(self) -> bool:
        parts: list[ModelResult | ChainResult] = [*self.models, *self.checkpoints]
        return all(part.status == "pass" for part in parts)
