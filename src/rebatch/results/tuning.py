"""What tuning and optimising return."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from rebatch.results.base import Result
from rebatch.results.conversion import Conversion
from rebatch.results.verification import Execution, Precision, Verification

Form = Literal["int8", "int8_blocks", "int8_convolution", "float16", "bfloat16"]
Choice = tuple[tuple[str, Form], ...]  # pairs of a layer's name and its form
# What decides a variant's error: the forms of its layers, and its provider's own precision.
Arithmetic = tuple[Choice, Precision]


@dataclass(frozen=True)
class VariantPlan:
    """The rewrites that make up one variant. With none, it is the plain conversion."""

    routed: bool = False  # each row computes only the branch that it selects
    tile: int | None = None  # the batch is processed this many rows at a time
    widened: bool = False  # a 16-bit float model computes in float32
    fused: bool = False  # patterns are put into the forms that have faster kernels
    gates: bool = False  # a recurrent cell of one step is a product for each gate
    execution: Execution | None = None  # how the file is run, if not in the usual way
    lowering: Choice = ()  # the layers that compute in a lower precision

    @property
    def arithmetic(self) -> Arithmetic:
        return self.lowering, self.execution.precision if self.execution else "float32"

    @property
    def is_lowered(self) -> bool:
        return self.arithmetic != ((), "float32")

    def with_arithmetic(self, arithmetic: Arithmetic, provider: str) -> VariantPlan:
        lowering, own = arithmetic
        usual = Execution(provider=provider)
        how = (self.execution or usual).model_copy(update={"precision": own})
        return replace(self, lowering=lowering, execution=None if how == usual else how)

    def __str__(self) -> str:
        parts: dict[str, object] = {"float32": self.widened, "fused": self.fused}
        parts |= {"gates": self.gates, "routed": self.routed, f"tiles of {self.tile}": self.tile}
        if how := self.execution:
            parts |= {
                f"{how.precision} arithmetic": how.precision != "float32",
                "pool": how.shares is False,
                "shares": how.shares and not how.tile,
                f"shares in tiles of {how.tile}": how.shares and how.tile,
            }
        lowered = [
            f"{count} layer{'s' * (count > 1)} in {form.replace('_', ' ')}"
            for form, count in sorted(Counter(form for _, form in self.lowering).items())
        ]
        return ", ".join([*lowered, *(name for name, used in parts.items() if used)]) or "plain"


class Variant(Result):
    name: str
    rows_per_s: float  # in the search, so at another moment than the other variants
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
    # The layers that it lowers are among `layers`, whose order identifies them in another export.
    plan: VariantPlan | None = None
    retried: bool = False  # whether the variants got more loops, after a failed verification
    variants: list[Variant]
    layers: list[LayerChoice] = []  # under an error budget
    execution: Execution | None = None  # of the variant that was kept
    providers: dict[str, float] = {}  # the rows per second of each one's fastest variant
    # How many times as fast the kept variant was in the final comparison, where it has that rival.
    gain_over_plain: float | None = None
    gain_over_float32: float | None = None
    gain_over_providers: dict[str, float] = {}
    unreliable: str | None = None  # why these timings cannot be trusted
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
