"""Trials: the batches that the batched model is given, with the original's result for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rebatch.discovery.feeding import carry, with_states
from rebatch.runtime.arrays import Row
from rebatch.signature.interface import Interface

Sample = tuple[Row, Row]  # a row, and the original's result for it
Results = Sequence[Row | None]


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

    def row_by_row(self) -> list[Trial]:
        return [self.keeping([k]) for k in range(self.size) if k not in self.neighbours]

    def original_steps(
        self, interface: Interface, run: Callable[[Row], Row]
    ) -> Iterator[tuple[list[Row], Results]]:
        """Yield each step's rows with the original's own states, and its results for them."""
        fed: list[Row] = []
        results: Results = []
        for step, rows in enumerate(self.steps):
            fed = self.following(interface, rows, fed, results)
            results = self.results[step] if step < len(self.results) else list(map(run, fed))
            yield fed, results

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


def play(
    trial: Trial,
    interface: Interface,
    original: Callable[[Row], Row],
    batched: Callable[[list[Row], Results], Results],
) -> Iterator[Outcome]:
    """Run both models through a trial. Each is fed its own states, so that errors add up as in use.

    Only the current step is held in memory.
    """
    batch: list[Row] = []
    latest: Results = []
    for step, (fed, results) in enumerate(trial.original_steps(interface, original)):
        batch = trial.following(interface, trial.steps[step], batch, latest)
        wanted = [None if k in trial.neighbours else want for k, want in enumerate(results)]
        got = batched(batch, wanted)
        for k, want in enumerate(wanted):
            if want is not None:
                yield Outcome(step, k, fed[k], want, got[k], batch)
        latest = [own or want for own, want in zip(got, results, strict=True)]
