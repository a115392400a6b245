"""Trials: the batches that the batched model is given, with the original's result for each row."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rebatch.discovery.feeding import carry, with_states
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.signature.interface import Interface

Sample = tuple[Row, Row]  # a row, and the original's result for it
Results = Sequence[Row | None]


def accepted(session: Session, rows: Iterable[Row]) -> list[Sample]:
    """The rows that an original can run, each with its result."""
    samples = []
    for row in rows:
        with contextlib.suppress(RunError):
            samples.append((row, session.run(row)))
    return samples


@dataclass(eq=False)
class Trial:
    """One batch, or a rollout of several steps."""

    purpose: str  # a phrase for the failure message, such as "with the rows permuted"
    steps: list[list[Row]]  # the rows of each step; only the first step's states count
    # The original's results for the first steps. Those of later steps are computed as they are
    # compared. A row that is only a neighbour need not have one.
    results: list[Results]
    state: dict[str, str] = field(default_factory=dict)  # in a rollout, each output with its input
    neighbours: frozenset[int] = frozenset()  # the rows that are not compared
    groups: tuple[str, ...] = ()  # under a budget, the sets of rows that it is judged with

    @property
    def size(self) -> int:
        return len(self.steps[0])

    @classmethod
    def of(cls, purpose: str, samples: Sequence[tuple[Row, Row | None]]) -> Trial:
        rows, results = [row for row, _ in samples], [result for _, result in samples]
        neighbours = frozenset(k for k, result in enumerate(results) if result is None)
        return cls(purpose, [rows], [results], neighbours=neighbours)

    def compared(self, step: int) -> Results:
        """The kept results of a step, with None for the neighbours."""
        return [None if k in self.neighbours else one for k, one in enumerate(self.results[step])]

    def keeping(self, rows: Sequence[int]) -> Trial:
        """A smaller batch of these rows."""
        return replace(
            self,
            steps=[[step[k] for k in rows] for step in self.steps],
            results=[[step[k] for k in rows] for step in self.results],
            neighbours=frozenset(n for n, k in enumerate(rows) if k in self.neighbours),
        )

    def following(
        self, interface: Interface, rows: list[Row], before: Sequence[Row], results: Results
    ) -> list[Row]:
        """A step's `rows`, with the states that the step before has left."""
        return [
            with_states(interface, row, carry(interface, self.state, fed, result or {}))
            for row, fed, result in zip(rows, before, results, strict=False)
        ] or rows


class Outcome(NamedTuple):
    """What both models made of one row at one step."""

    step: int
    row: int
    fed: Row  # the original's inputs
    want: Row
    got: Row | None  # None if an error has changed the shape of the result
    batch: list[Row]  # the batched model's inputs for all rows
