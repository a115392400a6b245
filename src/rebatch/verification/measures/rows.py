"""The measure of most checks: each row against the original's result for it."""

from __future__ import annotations

from collections.abc import Sequence

from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.faults import Fault
from rebatch.verification.measures.judge import Judge
from rebatch.verification.measures.lowered import lowered
from rebatch.verification.measures.tally import Tally
from rebatch.verification.trials import Trial


def each_row(case: Case, check: Check[Trial], trials: Sequence[Trial]) -> Fault | None:
    """Rows must be within the tolerance. A file that is not may still be within its budget."""
    if case.is_exact:
        tolerance = case.tolerance.for_extremes() if check.is_extreme else case.tolerance
        judge = Judge(case, check, tolerance)
        if difference := judge.first_unexcused(trials):
            fault: Fault | None = Fault(difference.describe(), difference, has_node=True)
        else:
            fault = judge.tally.lack_of_evidence()
        if fault is None or not case.pair.settings.has_budget:
            case.kept(Tally).add(judge.tally)
            return fault
        case.is_exact = False
        case.note(f"Without a budget it would fail: {fault.cause}.")
    return lowered(case, check, trials)
