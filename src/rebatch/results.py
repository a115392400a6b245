"""What each stage returns. These are saved as JSON, and the report reads nothing else."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, computed_field

from rebatch.settings import Axis


class Result(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings", populate_by_name=True)


class AxisChoice(Result):
    axis: Axis
    reason: str


class LoopedNode(Result):
    node: str
    operator: str
    reason: str


class Conversion(Result):
    inputs: dict[str, AxisChoice]
    outputs: dict[str, AxisChoice]
    looped: list[LoopedNode] = []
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


class Verification(Result):
    mismatch: Mismatch | None = None
    axes: dict[str, Axis] = {}
    outputs: list[OutputCheck] = []
    sizes: list[SizeCheck] = []
    rows: int = 0
    state: dict[str, str] = {}
    rollout_steps: int = 0
    boundary_flips: int = 0
    ill_conditioned_rows: int = 0
    notes: list[str] = []
    seed: int = 0
    seconds: float = 0.0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.mismatch is None

    @property
    def max_abs_diff(self) -> float:
        return max((size.max_abs_diff for size in self.sizes), default=0.0)
