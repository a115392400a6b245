"""What each stage returns. These are saved as JSON, and the report reads nothing else."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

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
