"""What converting a model returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from pydantic import Field

from rebatch.results.base import Result
from rebatch.settings import Axis


class AxisChoice(Result):
    axis: Axis
    reason: str
    # What the choice rests on. "traced" is a model that was traced at a batch above 1.
    basis: Literal["given", "traced", "inferred"] = Field(
        default="inferred", exclude=True, repr=False
    )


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


def loop_causes(looped: Iterable[LoopedNode], spell: Callable[[str], str] = str) -> list[LoopCause]:
    """In the graph's order, since the first cause often brings about the later ones."""
    groups: dict[str, list[LoopedNode]] = {}
    for node in looped:
        groups.setdefault(node.reason, []).append(node)
    causes = []
    for reason, nodes in groups.items():
        counts = Counter(node.operator for node in nodes).most_common()
        operators = [name if count == 1 else f"{count} {name}" for name, count in counts]
        names = [spell(node.node) for node in nodes]
        causes.append(LoopCause(len(nodes), reason, _first(operators, 5), _first(names, 3)))
    return causes


def _first(names: list[str], most: int) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class Conversion(Result):
    inputs: dict[str, AxisChoice]
    outputs: dict[str, AxisChoice]
    state: dict[str, str] = {}  # each output that feeds an input at the next time step
    state_reasons: dict[str, str] = {}  # what shows that each of those outputs is a state
    # The default values of states, on their way to the signature.
    initial_state: dict[str, str] = Field({}, exclude=True, repr=False)
    # The padded outputs, which have their lengths added. They go to the signature too.
    ragged: list[str] = Field(default=[], exclude=True, repr=False)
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
