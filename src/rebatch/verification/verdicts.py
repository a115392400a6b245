"""Verify a file under an error budget, which takes two verdicts.

The first is whether the file is within the budget of the original. The second is whether its rows
are independent, and the same at every batch size. A file that passes without a budget has both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rebatch.results import BudgetCheck, Mismatch, Verification
from rebatch.runtime.session import RunError
from rebatch.sampling.pair import ModelPair
from rebatch.verification import axes, outputs, provider, randomness, reach, replay
from rebatch.verification.accuracy import AccuracyCheck
from rebatch.verification.consistency import ConsistencyCheck
from rebatch.verification.leeway import Leeway
from rebatch.verification.mismatch import RowMismatch, describe
from rebatch.verification.planning import Planner
from rebatch.verification.trials import Trial


class Verdicts:
    """One verification. After a failure, `fault` and `leeway` are what a replay needs."""

    def __init__(
        self, pair: ModelPair, unpinned: ModelPair, result: Verification, label: str
    ) -> None:
        """`pair` has its random draws pinned, and `label` names the original in errors."""
        self._pair, self._unpinned, self._result = pair, unpinned, result
        self._planner = Planner(pair, result, label)
        settings = pair.settings
        self._check = BudgetCheck(max_error=settings.max_error, max_flips=settings.max_flips)
        self.fault: RowMismatch | None = None
        self.leeway: Leeway | None = None

    def give(
        self,
        without_budget: Callable[[], Verification],
        saved: replay.Saved | None,
        only_sizes: Sequence[int],
    ) -> Verification:
        """With `only_sizes` there is only the second verdict, and a replay has the failed one."""
        result, check = self._result, self._check
        replayed = self._planner.plan_replay(saved)[0] if saved else None
        leeway = saved.leeway if saved else None
        accuracy, exact = AccuracyCheck(self._pair, check, result), None
        if not only_sizes and leeway is None:
            try:
                result.mismatch = accuracy.judge(replayed)
            except RunError as error:
                result.mismatch = Mismatch(cause=f"it fails on typical rows: {error}")
            self.fault, check.within_budget = accuracy.fault, result.passed
        notes = list(result.notes)
        if accuracy.looks_exact and (exact := without_budget()).passed:
            return self._as_exact(exact, notes)
        if not self._pair.one_row:
            self._judge_rows(replayed, leeway, only_sizes)
        if exact is not None and exact.mismatch is not None and result.passed:
            result.notes.append(f"Without a budget it would fail: {exact.mismatch.cause}.")
        # What passes without a budget has to pass with one.
        if not result.passed and exact is None and (exact := without_budget()).passed:
            return self._as_exact(exact, notes)
        result.budget = check
        return result

    def _as_exact(self, exact: Verification, notes: Sequence[str]) -> Verification:
        check, self.fault = self._check, None
        if check.within_budget is False:
            exact.notes.append(
                "Its difference from the original is over the budget, but is no more than the "
                "rounding that verification accepts without one."
            )
        check.within_budget = None if check.within_budget is None else True
        check.exact, check.independent = True, None if self._pair.one_row else True
        exact.budget, exact.notes = check, list(dict.fromkeys([*exact.notes, *notes]))
        return exact

    def _judge_rows(
        self, replayed: Trial | None, leeway: Leeway | None, only_sizes: Sequence[int]
    ) -> None:
        pair, result, planner = self._pair, self._result, self._planner
        planned = [replayed] if replayed else planner.plan(only_sizes)
        extreme = planner.stress_trials
        if not replayed and not only_sizes:
            extreme = [*extreme, *reach.plan(pair, planner.scenarios, planned, extreme, result)]
        rows = ConsistencyCheck(pair)
        fault = rows.find_fault(planned, provider.runnable(pair, extreme, result), leeway)
        if fault is None:
            fault = randomness.check_draws(self._unpinned, planned, result.notes, lowered=True)
        self._check.independent = fault is None
        result.sizes = [rows.checker.sizes[size] for size in sorted(rows.checker.sizes)]
        expected = (r for trial in planned for step in trial.expected for r in step if r)
        result.outputs = outputs.statuses(pair, list({id(r): r for r in expected}.values()))
        axes.report(pair, rows.checker.unbatcher, result)
        if fault is not None:
            # Of two failures this one is reported, since no larger budget would mend it.
            self.fault, self.leeway = fault, rows.leeway or Leeway({})
            result.mismatch = describe(fault, None)
            return
        result.notes += _notes(rows, result)
        if result.passed and not replayed:
            result.mismatch = outputs.nothing_checked(result.outputs)


def _notes(rows: ConsistencyCheck, result: Verification) -> list[str]:
    notes = rows.checker.notes
    if rows.rounded_rows:
        notes.append(
            f"In {rows.rounded_rows:,} comparisons a row differs from its result at batch 1, "
            "because kernels round differently at another size. None depends on the other rows."
        )
    if rows.lost_rows:
        notes.append(
            f"{rows.lost_rows} of {result.extreme_rows} extreme rows give NaN or infinity where "
            "the original gives a number. The budget holds only for typical rows."
        )
    return notes
