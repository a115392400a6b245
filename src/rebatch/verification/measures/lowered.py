"""What a check's trials have to meet in a file that is only within a budget of its original.

Each row must be the file's own result for it at batch 1, whatever the other rows hold. And most
rows of each kind must be within the budget of the original's.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rebatch.graph.tolerances import scales
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification.allowances.batching import DIFFERS, Batching
from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.compare import NO_GAP, same_shapes
from rebatch.verification.faults import Difference, Fault
from rebatch.verification.measures import kinds
from rebatch.verification.measures.judge import Judge
from rebatch.verification.measures.tally import Tally
from rebatch.verification.replay import Limit
from rebatch.verification.trials import Trial

_ROWS_FOR_A_MAJORITY = 20
_OUTLIER_FRACTION, _OUTLIER_WITNESSES = 0.01, 4
# The factors on the worst row at batch 1, and on its 90th percentile.
_WORST_MARGIN, _USUAL_MARGIN = 3, 2


class _Single(NamedTuple):
    row: Row
    want: Row  # the original's result
    got: Row  # the file's, at batch 1


def lowered(case: Case, check: Check[Trial], trials: Sequence[Trial]) -> Fault | None:
    batches = [batch for trial in trials for batch in _as_batches(case, trial)]
    return _Lowered(case, check).first_fault(batches)


def _as_batches(case: Case, trial: Trial) -> list[Trial]:
    """A rollout's first, middle and last step, each with the original's states."""
    chosen = {0, len(trial.steps) // 2, len(trial.steps) - 1}
    return [
        replace(trial, steps=[fed], results=[results], state={})
        for step, (fed, results) in enumerate(case.original_steps(trial))
        if step in chosen
    ]


def _pool_alone(_: Case) -> dict[int, _Single]:
    """The pools' rows, by their id. They are run alone only once for all checks."""
    return {}


class _Lowered:
    def __init__(self, case: Case, check: Check[Trial]) -> None:
        self._case, self._check, self._distances = case, check, case.distances
        self._judge = judge = Judge(case, check, self._distances.tolerance)
        judge.allowances = [Batching(case, self._distances.tolerance, judge.run, self._is_too_far)]
        self._witnesses = case.kept(_pool_alone)
        self._alone: dict[int, _Single] = {}
        self._moved: dict[tuple[int, int | None], Difference] = {}  # those unlike at batch 1
        self._outliers: set[int] = set()

    def first_fault(self, trials: Sequence[Trial]) -> Fault | None:
        case = self._case
        if (failed := self._run_alone(trials)) is not None:
            return Fault(failed.describe(), failed, leeway={})
        own = [own for trial in trials if (own := self._against_itself(trial))]
        difference = self._judge.first_unexcused(own) or self._at_a_worse_size()
        case.kept(Tally).add(self._judge.tally)
        if difference is not None:
            return Fault(difference.describe(), difference, leeway=self._leeway)
        return None if case.saved else kinds.first_over_budget(case, self._check, self._rows(own))

    @functools.cached_property
    def _leeway(self) -> dict[str, Limit]:
        """How far rounding may take each output from the original's in a batch.

        It goes by the file's own distances at batch 1. Extreme rows are judged only by their kind.
        """
        case, distances = self._case, self._distances
        if case.saved and case.saved.leeway is not None:
            return case.saved.leeway
        rows, limits = (self._witnesses | self._alone).values(), {}
        for name in distances.outputs if rows and not self._check.is_extreme else ():
            scale = None
            if name in distances.continuous:
                sizes = [scales(one.want[name]).min() for one in rows if one.want[name].size]
                scale = float(np.median(sizes or [0]))
            found = [distances.of(name, one.got, one.want, scale or 0) for one in rows]
            finite = [distance for distance in found if distance < math.inf] or [0.0]
            # Other providers may lower the precision only from some batch size on, as cuBLAS does.
            least = 0.0 if case.pair.execution.provider == "cpu" else distances.limit(name)
            usual = _USUAL_MARGIN * float(np.quantile(finite, 0.9))
            limits[name] = Limit(scale, _WORST_MARGIN * max(*finite, least), max(usual, least))
        return limits

    def _exceeds(self, leeway: dict[str, Limit], got: Row, want: Row) -> bool:
        return any(
            self._distances.of(name, got, want, limit.least_scale or 0) > limit.worst
            for name, limit in leeway.items()
            if name in got
        )

    def _run_alone(self, trials: Sequence[Trial]) -> Difference | None:
        case, run = self._case, self._judge.run
        # A batch of one does not show which axis of an output is the batch axis.
        for trial in sorted((t for t in trials if t.size > 1), key=lambda t: t.size)[:1]:
            with contextlib.suppress(RunError, ShapeMismatch):
                run(trial.steps[0], trial.compared(0))
        pooled = [Trial.of("", pool.samples) for pool in case.pools if not case.saved]
        for trial in (*pooled, *trials):
            found = self._witnesses if trial in pooled else self._alone
            for row, want in zip(trial.steps[0], trial.compared(0), strict=True):
                if id(row) in self._witnesses:
                    found[id(row)] = self._witnesses[id(row)]
                if want is None or id(row) in found:
                    continue
                try:
                    found[id(row)] = _Single(row, want, *run([row], [want]))
                except (RunError, ShapeMismatch) as error:
                    if case.unbatcher.padded and isinstance(error, ShapeMismatch):
                        continue  # an error has changed a length, which typical rows count
                    return Difference.of_error(Trial.of(trial.purpose, [(row, want)]), error)
        return None

    def _against_itself(self, trial: Trial) -> Trial | None:
        alone = [self._alone.get(id(row)) for row in trial.steps[0]]
        results = [one.got if one else None for one in alone]
        own = Trial.of(trial.purpose, [*zip(trial.steps[0], results, strict=True)])
        own.neighbours |= trial.neighbours
        return own if len(own.neighbours) < own.size else None

    def _rows(self, trials: Sequence[Trial]) -> Iterator[Difference]:
        """Each row with the original's result, both in its batch and alone."""
        listed_alone = set()
        for trial in trials:
            for k in sorted(set(range(trial.size)) - trial.neighbours):
                row, want, alone = self._alone[id(trial.steps[0][k])]
                moved = self._moved.get((id(trial), k))
                got = moved.got if moved else alone
                yield Difference(trial, 0, k, NO_GAP, trial.steps[0], row, want, got)
                if (trial.purpose, id(row)) not in listed_alone:
                    listed_alone.add((trial.purpose, id(row)))
                    yield Difference(trial.keeping([k]), 0, 0, NO_GAP, [row], row, want, alone)

    def _is_too_far(self, difference: Difference) -> bool:
        """Whether an independent row is further from the original than rounding takes it."""
        self._moved[difference.stream] = replace(difference)
        row, want, _ = self._alone[id(difference.fed)]
        if id(row) in self._outliers or not self._exceeds(self._leeway, difference.got, want):
            return False
        self._outliers.add(id(row))
        is_rare = len(self._outliers) <= max(1, _OUTLIER_FRACTION * len(self._witnesses))
        return not (is_rare and self._spares_other_rows(difference))

    def _spares_other_rows(self, difference: Difference) -> bool:
        """A rare flip, such as at a Round, belongs to its row. A fault belongs to the place."""
        at, own = difference.row or 0, difference.fed
        others = [
            one
            for one in self._witnesses.values()
            if one.row is not own
            and same_shapes(own, one.row)
            and all(np.array_equal(one.row[name], own[name]) for name in self._case.shared)
        ][:_OUTLIER_WITNESSES]
        for one in others:
            rows, wanted = list(difference.batch), list(difference.trial.compared(0))
            rows[at], wanted[at] = one.row, one.got
            if self._exceeds(self._leeway, self._judge.run(rows, wanted)[at], one.want):
                return False
        return bool(others)

    def _at_a_worse_size(self) -> Difference | None:
        """A row of a batch size at which most rows are worse than is usual at batch 1."""
        if not self._moved:
            return None
        usual = {name: limit._replace(worst=limit.usual) for name, limit in self._leeway.items()}
        by_size = defaultdict(list)
        for moved in self._moved.values():
            if self._exceeds(usual, moved.got, self._alone[id(moved.fed)].want):
                by_size[moved.trial.size].append(moved)
        for size, unusual in sorted(by_size.items()):
            rounds = 2 if size in self._judge.sizes_in_shares else 1
            is_most = 2 * rounds * len(unusual) > self._judge.tally.sizes[size].rows
            if is_most and 2 * len({id(d.fed) for d in unusual}) > _ROWS_FOR_A_MAJORITY:
                self._leeway = usual
                return replace(unusual[0], gap=replace(unusual[0].gap, problem=DIFFERS))
        return None
