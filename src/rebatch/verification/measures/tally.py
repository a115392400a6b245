"""Count the rows that were compared, the allowances that they needed, and what evidence is left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from rebatch.results import Accepted, SizeCheck, Verification
from rebatch.runtime.arrays import Row
from rebatch.verification.allowances.base import Allowance, Excuse
from rebatch.verification.case import Case
from rebatch.verification.compare import NO_GAP, Gap
from rebatch.verification.faults import Difference, Fault
from rebatch.verification.trials import Trial

# An output is unchecked if more than this fraction of the ordinary rows are no evidence for it, or
# most rows of one kind are. A kind with only a few rows does not count by itself.
_FRACTION_WITHOUT_EVIDENCE, _ROWS_OF_A_KIND = 0.25, 8
_ALL = "ordinary rows"


class Tally:
    """For one check, or for all so far. Distinct rows are held by their `id`."""

    def __init__(self, case: Case, is_extreme: bool = False) -> None:
        self._case, self._is_extreme = case, is_extreme
        self.sizes: dict[int, SizeCheck] = {}
        self.unchecked: dict[str, str] = {}  # outputs, with the reason
        self._extreme: dict[int, Row] = {}
        self._uses: list[tuple[type[Allowance], Accepted]] = []  # for ordinary rows
        self._flips = 0
        self._streams: set[object] = set()  # those that are ill-conditioned
        # For extreme rows, the cause for each.
        self._extreme_uses: dict[type[Allowance], dict[int, str]] = defaultdict(dict)
        self._compared: dict[str, set[int]] = defaultdict(set)  # by kind
        self._unsupported: dict[tuple[str, str], dict[int, Difference]] = defaultdict(dict)

    def count(self, trial: Trial, compared: Sequence[tuple[Row, Gap]]) -> None:
        rows = {id(row): row for row, _ in compared}
        if self._is_extreme:
            self._extreme |= rows
        elif rows:
            size = self.sizes.setdefault(trial.size, SizeCheck(batch=trial.size))
            error = max(0.0, *(gap.error for _, gap in compared))
            used = max(0.0, *(gap.tolerance_ratio for _, gap in compared))
            _add_rows(size, len(compared), error, used)
            for kind in _kinds(trial):
                self._compared[kind].update(rows)

    def allow(
        self,
        difference: Difference,
        granted: Sequence[tuple[Allowance, Excuse]],
        gaps: Sequence[Gap],
        is_counted: bool = True,
    ) -> None:
        """Record a row that is outside the tolerance by these `gaps`, and what allows for that."""
        trial, row = difference.trial, difference.history[-1]
        for allowance, excuse in granted:
            own = {name for name, size in excuse.sizes.items() if size > allowance.bound}
            difference.beyond |= own
            if self._is_extreme:
                self._extreme_uses[type(allowance)][id(row)] = excuse.cause
                continue
            worst = max(gaps, key=lambda gap: gap.error, default=NO_GAP)
            use = Accepted(
                rows=is_counted,
                beyond_bound=is_counted and bool(own),
                max_abs_diff=worst.error,
                output=worst.output,
            )
            self._uses.append((type(allowance), use))
            self._flips += excuse.flips if is_counted else 0
            if allowance.name == "noise":
                self._streams.add(difference.stream)
        if not is_counted:
            return
        remaining = None if difference.beyond else granted[-1][1].gap
        self.count(trial, [(row, remaining or NO_GAP)])
        for gap in gaps:
            if gap.output in difference.beyond and not self._is_extreme:
                difference.gap = gap
                for kind in _kinds(trial):
                    self._unsupported[gap.output, kind].setdefault(id(row), difference)

    def is_hopeless(self, rows: int) -> bool:
        """Whether an output will lack evidence, even if all the rest of these rows are right."""
        most = _FRACTION_WITHOUT_EVIDENCE * (rows + len(self._case.kept(Tally)._compared[_ALL]))
        return any(len(own) > most for (_, kind), own in self._unsupported.items() if kind == _ALL)

    def lack_of_evidence(self) -> Fault | None:
        """The fault of an output that rests on allowances beyond their bounds in too many rows."""
        earlier = self._case.kept(Tally)
        for (output, kind), own in self._unsupported.items():
            count = len(own.keys() | earlier._unsupported.get((output, kind), {}).keys())
            total = len(self._compared[kind] | earlier._compared.get(kind, set()))
            fraction = _FRACTION_WITHOUT_EVIDENCE if kind == _ALL else 0.5
            if count > fraction * total and (kind == _ALL or total >= _ROWS_OF_A_KIND):
                worst = max(own.values(), key=lambda difference: difference.gap.error)
                reason = self.unchecked[output] = (
                    f"differs by up to {worst.gap.error:.1e} in {count:,} of {total:,} {kind}, "
                    "where the original magnifies rounding too much to tell that from a fault"
                )
                return Fault(f"output {output!r} is unchecked: it {reason}", worst, has_node=True)
        return None

    def add(self, other: Tally) -> None:
        for batch, size in other.sizes.items():
            total = self.sizes.setdefault(batch, SizeCheck(batch=batch))
            _add_rows(total, size.rows, size.max_abs_diff, size.tolerance_used)
        self.unchecked |= other.unchecked
        self._extreme |= other._extreme
        self._uses += other._uses
        self._flips += other._flips
        self._streams |= other._streams
        for allowance, causes in other._extreme_uses.items():
            self._extreme_uses[allowance] |= causes
        for kind, rows in other._compared.items():
            self._compared[kind] |= rows
        for key, differences in other._unsupported.items():
            self._unsupported[key] |= differences

    def report(self, result: Verification) -> None:
        result.sizes = [self.sizes[size] for size in sorted(self.sizes)]
        result.extreme_rows, result.boundary_flips = len(self._extreme), self._flips
        for allowance, use in self._uses:
            total = result.allowances.setdefault(allowance.name, Accepted())
            total.rows += use.rows
            total.beyond_bound += use.beyond_bound
            if use.max_abs_diff > total.max_abs_diff:
                total.max_abs_diff, total.output = use.max_abs_diff, use.output
        for allowance, rows in self._extreme_uses.items():
            result.allowances.setdefault(allowance.name, Accepted()).extreme_rows = len(rows)
            causes = ", ".join(sorted(set(rows.values()) - {""}))
            result.notes.append(
                f"{len(rows)} of {result.extreme_rows} extreme rows {allowance.wording}"
                + (f" ({causes})." if causes else ".")
            )
        for allowance in dict.fromkeys(a for a, _ in self._uses if not a.holds_in_any_batch):
            count = result.allowances[allowance.name].rows
            result.notes.append(f"{count:,} of the compared rows {allowance.wording}.")
        result.flipped = result.allowances.get("flip", Accepted())
        result.ill_conditioned = result.allowances.get("noise", Accepted())
        result.ill_conditioned_rows = len(self._streams)


def _kinds(trial: Trial) -> tuple[str, str]:
    return _ALL, f"rows {trial.purpose or f'at batch {trial.size}'}"


def _add_rows(total: SizeCheck, rows: int, error: float, tolerance_used: float) -> None:
    total.rows += rows
    total.max_abs_diff = max(total.max_abs_diff, error)
    total.tolerance_used = max(total.tolerance_used, tolerance_used)
