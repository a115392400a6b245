"""A row that differs from the original's, and the message that reports it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from rebatch.results import Mismatch
from rebatch.runtime.arrays import Row
from rebatch.verification.compare import Gap
from rebatch.verification.trials import Trial


@dataclass
class RowMismatch:
    """A row outside the tolerance. `row` and `got` are None if the batch failed as a whole."""

    trial: Trial
    step: int
    row: int | None
    gap: Gap
    feed: Row = field(default_factory=dict)  # the batched model's inputs at this step
    got: Row | None = None  # the batched model's result for this row

    @property
    def stream(self) -> tuple[int, int | None]:
        """A key that is equal for all steps of one row of a trial."""
        return id(self.trial), self.row

    @property
    def fingerprint(self) -> Hashable:
        """A key that is equal wherever the same inputs gave the same result, in any batch."""
        history = tuple(id(rows[self.row or 0]) for rows in self.trial.steps[: self.step + 1])
        return history, tuple((a.shape, a.tobytes()) for a in (self.got or {}).values())


def describe(fault: RowMismatch, first_node: str | None) -> Mismatch:
    gap, trial = fault.gap, fault.trial
    step = fault.step if trial.state else None
    place = f"at batch {trial.size}" + ("" if fault.row is None else f", row {fault.row}")
    place += ("" if step is None else f", step {step}") + (
        f", {trial.purpose}" if trial.purpose else ""
    )
    cause = (
        f"output {gap.output!r} {gap.problem} {place}"
        if gap.output
        else f"it fails {place}: {gap.problem}"
    )
    if fault.row is not None and np.isfinite(gap.error):
        cause += f": max abs diff {gap.error:.1e}"
        cause += (
            f", {gap.tolerance_ratio:.3g} times the tolerance"
            if np.isfinite(gap.tolerance_ratio)
            else ""
        )
    return Mismatch(
        cause=cause,
        output=gap.output or None,
        batch=trial.size,
        row=fault.row,
        step=step,
        error=None if fault.row is None else gap.error,
        first_node=first_node,
    )
