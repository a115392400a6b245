"""The first verdict under a budget: the file against the original, on fresh typical rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rebatch.errors import quoted
from rebatch.results import BudgetCheck, Mismatch, Verification
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.verification import typical
from rebatch.verification.budget import Compared, ErrorMeter, Measurement
from rebatch.verification.checker import RowChecker
from rebatch.verification.compare import Gap
from rebatch.verification.judge import Judge
from rebatch.verification.mismatch import RowMismatch
from rebatch.verification.trials import Trial

_MOST_EXPLAINED = 64  # more rows with flips than this are not put down to rounding


class AccuracyCheck:
    """Fills in the figures of `check`, and the notes of `result`."""

    def __init__(self, pair: ModelPair, check: BudgetCheck, result: Verification) -> None:
        self._pair, self._check, self._result = pair, check, result
        self.fault: RowMismatch | None = None  # the worst row, for a replay
        self.looks_exact = False  # whether most rows are within the usual tolerance

    def judge(self, replayed: Trial | None = None) -> Mismatch | None:
        """Judge fresh rows or, in a replay, each compared row of that trial on its own."""
        pair, check = self._pair, self._check
        meter = ErrorMeter(pair, "verdict", [typical.Group([replayed])] if replayed else None)
        measured = self._measure(meter)
        if replayed:
            check.replayed = True
            most = max(row.flip_share for row in measured.rows)
            measured = replace(measured, error=measured.worst_error, flips=most)
        check.rows, check.recorded = len(measured.rows), meter.recorded
        check.rollout_steps, check.discrete_outputs = meter.rollout_steps, sorted(meter.discrete)
        check.flips = measured.flips if meter.discrete else None
        check.max_abs_diff = max(row.difference for row in measured.rows)
        if meter.continuous:
            check.error, check.worst_error = measured.error, measured.worst_error
            check.output = measured.worst.output
        usual = [row.error <= meter.usual_error and not row.flipped for row in measured.rows]
        self.looks_exact = 2 * sum(usual) > len(usual)
        if not meter.meets(measured):
            return self._over_budget(meter, measured)
        if replayed:
            return None
        self._result.notes += self._notes(meter)
        return self._on_zeros(meter)

    def _measure(self, meter: ErrorMeter) -> Measurement:
        measured = meter.measure(self._pair.open_batched().run)
        flipped = [row for row in measured.rows if row.flipped]
        if measured.flips <= meter.max_flips or len(flipped) > _MOST_EXPLAINED:
            return measured
        # Even a float32 part of the file flips a value that sits on a boundary.
        for row in flipped:
            if not self._is_rounding(meter, row):
                break
            meter.excused.add(row.key)
        if not meter.excused:
            return measured
        self._result.notes.append(
            f"In {len(meter.excused)} rows a discrete value sits on a rounding boundary in the "
            "original. Those flips are not counted against the budget."
        )
        return meter.measure(self._pair.open_batched().run)

    def _is_rounding(self, meter: ErrorMeter, row: Compared) -> bool:
        trial = _only(row)
        trial = Trial("", trial.steps[-1:], trial.expected[-1:])
        checker = RowChecker(self._pair, meter.tolerance, row.expected.keys() - row.flipped.keys())
        (found,) = checker.mismatch_groups([trial])
        judge = Judge(self._pair, meter.tolerance, checker, Verification())
        return bool(found) and judge.first_fault(found) is None

    def _on_zeros(self, meter: ErrorMeter) -> Mismatch | None:
        """A scale taken from a row of zeros is zero, and such rows are common after a reset."""
        pair, main = self._pair, meter.groups[0]
        assert main.scenario is not None
        row = dict(main.trials[0].steps[0][0])
        for x in main.scenario.inputs:
            is_drawn = x.name not in main.scenario.shared and x.shape == row[x.name].shape
            if is_drawn and x.unconstrained.any():
                row[x.name] = np.where(x.unconstrained, 0, row[x.name]).astype(x.dtype)
        samples = typical.accepted(Session(pair.original, pair.settings), [row])
        if not samples:
            return None
        zeros = ErrorMeter(pair, groups=[typical.Group([Trial.of("on a row of zeros", samples)])])
        measured = zeros.measure(pair.open_batched().run)
        return self._over_budget(zeros, measured) if measured.worst.is_invalid else None

    def _over_budget(self, meter: ErrorMeter, measured: Measurement) -> Mismatch:
        row, rows = measured.worst, f"{len(measured.rows):,} rows"
        output, size = row.output, row.error
        if row.is_invalid:
            place = row.trial.purpose or f"in at least one of {rows}"
            cause = f"has NaN or infinity {place}, where the original has a number"
        elif measured.error > meter.max_error:
            limit = "max_error" if self._pair.settings.max_error else "the tolerance"
            sizes = f"99 % of {rows} are within {measured.error:.3g}, and the worst has {size:.3g}"
            if self._check.replayed:
                sizes = f"the saved row has an error of {size:.3g}"
            cause = f"is over the budget: {sizes}, but {limit} is {meter.max_error:g}"
        else:
            row = max(measured.rows, key=lambda row: row.flip_share)
            output, size = measured.flipped_output, math.nan
            cause = (
                f"is over the budget: a share of {measured.flips:.3g} of its values differ in "
                f"{rows}, but max_flips is {meter.max_flips:g}"
            )
        self.fault = RowMismatch(_only(row), row.step, row.row, Gap(output or ""))
        return Mismatch(
            cause=f"output {output!r} {cause}",
            output=output,
            batch=row.trial.size,
            row=row.row,
            step=row.step if row.trial.state else None,
            error=None if math.isnan(size) else row.difference,
        )

    def _notes(self, meter: ErrorMeter) -> Sequence[str]:
        notes, settings = [], self._pair.settings
        fresh = sum(trial.size for trial in meter.groups[0].trials)
        if fresh < typical.ENOUGH_ROWS:
            cure = f"Record {2 * typical.ENOUGH_ROWS} or more, since tuning takes half."
            notes.append(
                f"Only {fresh} fresh rows were judged, which is too few to show that 99 % of all "
                f"rows are within the budget. "
                + (cure if meter.recorded else "The model is too slow or too large for more.")
            )
        if settings.max_flips is not None and not meter.discrete:
            notes.append("max_flips has no effect, because no output is discrete.")
        if settings.max_error is not None and not meter.continuous:
            notes.append(
                f"max_error has no effect, because the values of {quoted(sorted(meter.discrete))} "
                "are discrete. Their budget is max_flips."
            )
        return notes


def _only(row: Compared) -> Trial:
    """The row's trial up to its step, with the other rows as mere neighbours."""
    trial, end = row.trial, row.step + 1
    expected = [[r if k == row.row else None for k, r in enumerate(s)] for s in trial.expected]
    return replace(trial, steps=trial.steps[:end], expected=expected[:end])
