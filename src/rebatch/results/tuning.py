"""What tuning and optimising return."""

from __future__ import annotations

from rebatch.results.base import Result
from rebatch.results.conversion import Conversion
from rebatch.results.verification import (
    Execution,
    Verification,
)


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
