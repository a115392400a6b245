"""What each stage returns. These are saved as JSON, and the report reads nothing else."""

# ruff: noqa: F401 (the package offers the names of its modules)
from rebatch.results.applying import Applied, Shard
from rebatch.results.base import Result
from rebatch.results.conversion import AxisChoice, Conversion, LoopCause, LoopedNode, loop_causes
from rebatch.results.summary import (
    ChainResult,
    Change,
    Drift,
    Job,
    LastGood,
    ModelResult,
    NodeTimings,
    NotCompared,
    Series,
    Source,
    Status,
    Summary,
)
from rebatch.results.timing import (
    Benchmark,
    CpuFallback,
    CpuNode,
    GpuUse,
    Point,
    Recommendation,
    Timing,
)
from rebatch.results.tuning import (
    LayerChoice,
    LayerForm,
    Optimization,
    OptimizationStep,
    Optimized,
    Tuned,
    Tuning,
    Variant,
    VariantPlan,
)
from rebatch.results.verification import (
    Accepted,
    BudgetCheck,
    Execution,
    Mismatch,
    OutputCheck,
    Padding,
    Precision,
    SizeCheck,
    Trim,
    Unreached,
    Verification,
    VerifiedConversion,
)
