"""What each stage returns. These are saved as JSON, and the report reads nothing else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, computed_field

from rebatch.limits import MAX_PADDED_LENGTH
from rebatch.settings import Axis


class Result(BaseModel):
    model_config = ConfigDict(
        ser_json_inf_nan="strings", populate_by_name=True, serialize_by_alias=True
    )


class AxisChoice(Result):
    axis: Axis
    reason: str


class LoopedNode(Result):
    node: str
    operator: str
    reason: str


class LoopCause(NamedTuple):
    """The looped nodes that have one reason in common, summed up for a reader."""

    nodes: int
    reason: str
    operators: str
    examples: str


def loop_causes(looped: Iterable[LoopedNode]) -> list[LoopCause]:
    """In the graph's order, since the first cause often brings about the later ones."""
    groups: dict[str, list[LoopedNode]] = {}
    for node in looped:
        groups.setdefault(node.reason, []).append(node)
    causes = []
    for reason, nodes in groups.items():
        counts = Counter(node.operator for node in nodes).most_common()
        operators = [name if count == 1 else f"{count} {name}" for name, count in counts]
        names = [node.node for node in nodes]
        causes.append(LoopCause(len(nodes), reason, _first(operators, 5), _first(names, 3)))
    return causes


def _first(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" * (len(names) > most))


class Conversion(Result):
    inputs: dict[str, AxisChoice]
    outputs: dict[str, AxisChoice]
    state: dict[str, str] = {}  # each output that feeds an input at the next time step
    # Of a padded output, the axes that the original lacks for a row where their lengths are 1.
    squeezed: dict[str, list[int]] = {}
    looped: list[LoopedNode] = []
    grouped: list[str] = []  # the If nodes that run once for each group of rows that agree
    notes: list[str] = []
    nodes_before: int
    nodes_after: int
    seconds: float = 0.0

    @property
    def axes(self) -> dict[str, Axis]:
        return {name: choice.axis for name, choice in (self.inputs | self.outputs).items()}


class OutputCheck(Result):
    name: str
    status: Literal["checked", "random", "unchecked"]
    note: str = ""


class SizeCheck(Result):
    """The worst row at one batch size. `tolerance_used` above 1 is a mismatch."""

    batch: int
    rows: int = 0
    max_abs_diff: float = 0.0
    tolerance_used: float = 0.0


class Unreached(Result):
    """An outcome of an If, Where or Clip in the original that no compared row had."""

    node: str
    operator: str
    outcome: str  # such as "else branch", "true side" or "upper limit"


class Mismatch(Result):
    cause: str
    output: str | None = None
    batch: int | None = None
    row: int | None = None
    step: int | None = None
    error: float | None = None
    first_node: str | None = None
    saved_rows: str | None = None
    replay: str | None = None


class Accepted(Result):
    """Rows that are outside the tolerance for one accepted cause, and how far they are off."""

    rows: int = 0  # counted like the rows of a `SizeCheck`: once for each time they were compared
    max_abs_diff: float = 0.0
    output: str | None = None  # the output with that difference


class BudgetCheck(Result):
    """The two verdicts of a verification under an error budget. None means not judged."""

    max_error: float | None = None
    max_flips: float | None = None
    within_budget: bool | None = None  # the first verdict: against the original
    independent: bool | None = None  # the second: against the same file at batch 1
    # Whether the file also passes without a budget, and so differs only by rounding.
    exact: bool = False
    error: float | None = None  # 99 % of the rows are within this
    worst_error: float | None = None
    output: str | None = None  # the output with the worst error
    max_abs_diff: float = 0.0  # in any continuous output
    flips: float | None = None  # the largest share of a discrete output's values that differ
    discrete_outputs: list[str] = []
    rows: int = 0
    recorded: bool = False
    replayed: bool = False
    rollout_steps: int = 0

    @property
    def kind_of_rows(self) -> str:
        return "saved" if self.replayed else "recorded" if self.recorded else "generated"


Precision = Literal["float32", "tf32", "bfloat16"]


class Execution(Result):
    """How a file is best run. The other fields apply only on this `provider`."""

    model_config = ConfigDict(frozen=True)

    provider: str = "cpu"  # without a device number
    precision: Precision = "float32"  # the provider's own arithmetic, which is not in the graph
    shares: bool = False  # each thread runs a share of the rows
    tile: Annotated[int, Field(ge=1)] | None = None  # the most rows of a share in one call


class Trim(Result):
    """An axis of an output whose size follows the length of the row."""

    axis: Annotated[int, Field(ge=0)]
    scale: int = 1
    offset: int = 0
    stride: Annotated[int, Field(ge=1)] = 1

    def size(self, length: int) -> int:
        return max(0, (self.scale * length + self.offset) // self.stride)


class Padding(Result):
    """How rows of different lengths can share a batch. Axes are those of the original's row."""

    inputs: dict[str, list[Annotated[int, Field(ge=0)]]]  # the axes that have the row's length
    masks: dict[str, Literal[0, 1]] = {}  # the value that each is padded with; others get zeros
    lengths: list[str] = []  # the inputs that hold the row's length
    outputs: dict[str, list[Trim]] = {}
    # The range of lengths that was verified.
    shortest: Annotated[int, Field(ge=1)] = 1
    longest: Annotated[int, Field(le=MAX_PADDED_LENGTH)] = MAX_PADDED_LENGTH


class Verification(Result):
    mismatch: Mismatch | None = None
    axes: dict[str, Axis] = {}
    outputs: list[OutputCheck] = []
    sizes: list[SizeCheck] = []
    rows: int = 0
    extreme_rows: int = 0  # compared on top of `rows`, and left out of `sizes`
    state: dict[str, str] = {}
    rollout_steps: int = 0
    boundary_flips: int = 0
    ill_conditioned_rows: int = 0
    flipped: Accepted = Accepted()
    ill_conditioned: Accepted = Accepted()
    unreached: list[Unreached] = []
    execution: Execution | None = None  # how the batched file was run
    budget: BudgetCheck | None = None
    padding: Padding | None = None  # set if padded rows were shown to equal unpadded ones
    padding_warning: str | None = None  # set if they differ in spite of a mask or a length input
    notes: list[str] = []
    seed: int = 0
    seconds: float = 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.mismatch is None

    @property
    def max_abs_diff(self) -> float:
        """The largest difference apart from that of accepted flips, which `flipped` gives."""
        lowered = self.budget.max_abs_diff if self.budget and not self.budget.exact else 0.0
        return max([lowered, *(size.max_abs_diff for size in self.sizes)])


class VerifiedConversion(Conversion):
    verification: Verification


class Variant(Result):
    name: str
    rows_per_s: float
    # Under an error budget, as measured on the search's rows.
    error: float | None = None
    flips: float | None = None
    within_budget: bool | None = None


class LayerForm(Result):
    """One layer in one form, while all others are in float32."""

    form: str
    speedup: float  # of the layer by itself
    # In the model's outputs, and measured only for a form that is faster.
    error: float | None = None  # the root mean square of the rows' errors
    flips: float | None = None


class LayerChoice(Result):
    name: str  # that of the layer's result
    operator: str
    form: str = "float32"
    reason: str | None = None  # why it stays in float32
    tried: list[LayerForm] = []

    @property
    def chosen(self) -> LayerForm | None:
        return next((tried for tried in self.tried if tried.form == self.form), None)


class Tuning(Result):
    batch: int
    threads: int
    kept: str
    variants: list[Variant]
    layers: list[LayerChoice] = []  # under an error budget
    execution: Execution | None = None  # of the variant that was kept
    providers: dict[str, float] = {}  # the rows per second of each one's fastest variant
    notes: list[str] = []
    seconds: float = 0.0

    @property
    def measures(self) -> list[str]:
        """Which of `error` and `flips` the variants have."""
        names = ("error", "flips")
        return [n for n in names if any(getattr(v, n) is not None for v in self.variants)]


class Tuned(Result):
    conversion: Conversion
    tuning: Tuning
    verification: Verification


class OptimizationStep(Result):
    name: str
    seconds: float
    nodes_before: int
    nodes_after: int


class Optimization(Result):
    steps: list[OptimizationStep] = []
    tied_to: str | None = None  # what the runtime's own graph needs, unless it is portable
    tied_file: str | None = None
    tied_sha256: str | None = None


class Optimized(Result):
    written: list[str]  # the portable model, and then the tied one if there is one
    optimization: Optimization
    verification: Verification


class Timing(Result):
    """One call timed many times. `spread` is how far the last windows' rates lay apart."""

    rows_per_s: float = 0.0
    p50_ms: float = 0.0
    p95_ms: float = 0.0
    p99_ms: float = 0.0
    samples: int = 0
    spread: float = 0.0
    settled: bool = False
    waiting: float = 0.0  # the share of the time that was spent waiting for a CPU


class Point(Timing):
    batch: int
    threads: int = 0
    status: Literal["ok", "out of memory"] = "ok"
    loop_rows_per_s: float = 0.0
    gain: float = 0.0
    peak_memory_mib: float | None = None
    peak_gpu_memory_mib: float | None = None
    eager_rows_per_s: float | None = None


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
    fallback: CpuFallback | None = None  # None if no batch fitted in memory


class Benchmark(Result):
    points: list[Point] = []
    search: list[Point] = []  # the other batch sizes that were timed for the recommendation
    thread_sweep: list[Point] = []
    loop: Timing
    recommendation: Recommendation
    gpu: GpuUse | None = None
    timed_shapes: dict[str, list[int]] = {}  # of one row, for the inputs that have an open size
    notes: list[str] = []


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
