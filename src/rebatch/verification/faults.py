"""A row that differs from its reference, and the fault that it is if nothing allows for that."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from rebatch.results import Mismatch
from rebatch.runtime.arrays import Row
from rebatch.verification.compare import Gap
from rebatch.verification.replay import Limit
from rebatch.verification.trials import Trial


@dataclass(eq=False)
class Difference:
    """A row outside the tolerance. `row` is None if the batch failed as a whole."""

    trial: Trial
    step: int
    row: int | None
    gap: Gap
    batch: list[Row] = field(default_factory=list)  # the batched model's inputs at this step
    fed: Row = field(default_factory=dict)  # the original's inputs for this row
    want: Row = field(default_factory=dict)
    got: Row = field(default_factory=dict)  # only the outputs that no allowance has covered yet
    noise: Row | None = None  # how far rounding can move its values, once that has been measured
    beyond: set[str] = field(default_factory=set)  # the outputs that were allowed beyond a bound

    @classmethod
    def of_error(cls, trial: Trial, error: Exception, step: int = 0) -> Difference:
        """The batched model has failed to run, or has given an output of the wrong shape."""
        return cls(trial, step, None, Gap(getattr(error, "output", ""), problem=str(error)))

    @property
    def stream(self) -> tuple[int, int | None]:
        """A key that is equal for all steps of one row of a trial."""
        return id(self.trial), self.row

    @property
    def history(self) -> list[Row]:
        """The row at each step so far, as it was drawn."""
        return [rows[self.row or 0] for rows in self.trial.steps[: self.step + 1]]

    @property
    def fingerprint(self) -> Hashable:
        """A key that is equal wherever the same inputs gave the same result, in any batch."""
        results = tuple((array.shape, hash(array.tobytes())) for array in self.got.values())
        return tuple(map(id, self.history)), results

    def to_replay(self) -> Trial:
        """The trial up to this step. Other rows are neighbours, as they may have an excuse."""
        trial = self.trial
        others = trial.neighbours if self.row is None else set(range(trial.size)) - {self.row}
        return replace(trial, steps=trial.steps[: self.step + 1], neighbours=frozenset(others))

    def describe(self) -> str:
        gap, trial, row = self.gap, self.trial, self.row
        place = f"at batch {trial.size}" + ("" if row is None else f", row {row}")
        place += f", step {self.step}" if trial.state else ""
        place += f", {trial.purpose}" if trial.purpose else ""
        cause = f"it fails {place}: {gap.problem}"
        if gap.output:
            cause = f"output {gap.output!r} {gap.problem} {place}"
        if row is not None and np.isfinite(gap.error):
            cause += f": max abs diff {gap.error:.1e}"
            if np.isfinite(gap.tolerance_ratio):
                cause += f", {gap.tolerance_ratio:.3g} times the tolerance"
        return cause


@dataclass
class Fault:
    """Why a check failed."""

    cause: str
    difference: Difference | None = None  # the row that a replay runs
    is_over_budget: bool = False  # whether a larger budget would mend it
    has_node: bool = False  # whether it makes sense to look for the first node that differs
    leeway: dict[str, Limit] | None = None  # if a row depends on its batch under a budget

    def mismatch(self) -> Mismatch:
        if (difference := self.difference) is None:
            return Mismatch(cause=self.cause)
        return Mismatch(
            cause=self.cause,
            output=difference.gap.output or None,
            batch=difference.trial.size,
            row=difference.row,
            step=difference.step if difference.trial.state else None,
            error=None if difference.row is None else difference.gap.error,
        )
