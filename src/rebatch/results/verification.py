"""What verifying a model returns."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, computed_field

from rebatch.limits import MAX_PADDED_LENGTH
from rebatch.results.base import Result
from rebatch.results.conversion import Conversion
from rebatch.settings import Axis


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
    beyond_bound: int = 0  # of those, the rows that needed so much that they are no evidence
    max_abs_diff: float = 0.0
    output: str | None = None  # the output with that difference
    extreme_rows: int = 0  # on top of `rows`, and left out of the difference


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
    flips: float | None = None  # the largest fraction of a discrete output's values that differ
    discrete_outputs: list[str] = []
    rows: int = 0
    recorded: bool = False
    replayed: bool = False
    rollout_steps: int = 0

    @property
    def kind_of_rows(self) -> str:
        return "saved" if self.replayed else "recorded" if self.recorded else "generated"


Precision = Literal["float32", "tf32", "float16", "bfloat16"]


class Execution(Result):
    """How a file is best run. The other fields apply only on this `provider`."""

    model_config = ConfigDict(frozen=True)

    provider: str = "cpu"  # without a device number
    precision: Precision = "float32"  # the provider's own arithmetic, which is not in the graph
    shares: bool | None = None  # each thread runs a share of the rows; None leaves it to the runner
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
    allowances: dict[str, Accepted] = {}  # by name; the next two are "flip" and "noise"
    flipped: Accepted = Accepted()
    ill_conditioned: Accepted = Accepted()
    unreached: list[Unreached] = []
    execution: Execution | None = None  # how the batched file was run
    rtol: float | None = None  # the user's own tolerances, if any were given
    atol: float | None = None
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
