"""Compare the stress trials, once the ordinary ones have passed.

They are kept apart so that their huge values neither widen the tolerance of ordinary rows nor enter
the reported differences.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rebatch.graph import draws
from rebatch.graph.tolerances import default_rtols
from rebatch.results import Verification
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import RunError, Session
from rebatch.sampling.pair import ModelPair
from rebatch.signature.unbatch import ShapeMismatch, Unbatcher
from rebatch.verification import kernels
from rebatch.verification.checker import RowChecker
from rebatch.verification.compare import Tolerance
from rebatch.verification.judge import Judge
from rebatch.verification.mismatch import RowMismatch
from rebatch.verification.trials import Trial

_FUSIONS = "the runtime's fusions"
_NON_FINITE = "NaN and infinity on OpenVINO"


class StressCheck:
    """Accepts what the judge accepts, and differences that depend on the runtime's kernels."""

    def __init__(self, pair: ModelPair, unbatcher: Unbatcher) -> None:
        self._pair, rtols = pair, default_rtols(pair.model.graph)
        # The rows are too few and too unlike to tell which positions are always small.
        self._tolerance = Tolerance(rtols, pair.settings, ())
        skipped_outputs = draws.random_outputs(pair.model, pinned=True)
        self._checker = RowChecker(pair, self._tolerance, skipped_outputs)
        self._checker.unbatcher = unbatcher
        # The user's tolerance is meant for values of the usual size, so the default one counts too.
        defaults = pair.settings.model_copy(update={"rtol": None, "atol": None})
        self._judge = Judge(pair, Tolerance(rtols, defaults, ()), self._checker, Verification())
        self._causes: dict[int, str] = {}  # by the id of a row whose result depends on a kernel
        self._rounded: set[int] = set()  # the ids of the rows that the judge was asked about

    def find_fault(self, trials: Sequence[Trial], result: Verification) -> RowMismatch | None:
        """Return the first fault. What was accepted goes into the notes of `result`."""
        if (fault := self._first_fault(trials)) is not None:
            return _only_its_row_compared(fault)
        if self._causes:
            causes = ", ".join(sorted(set(self._causes.values())))
            result.notes.append(
                f"{len(self._causes)} of {result.extreme_rows} extreme rows differ where the "
                f"runtime's own result depends on the kernel ({causes}), and were not judged there."
            )
        if self._rounded:
            result.notes.append(
                f"{len(self._rounded)} of {result.extreme_rows} extreme rows differ by what "
                "rounding explains."
            )
        return None

    def _first_fault(self, trials: Sequence[Trial]) -> RowMismatch | None:
        for group in self._checker.mismatch_groups(trials):
            for failed in (mismatch for mismatch in group if mismatch.got is None):
                if (fault := self._retry_without_undefined_rows(failed)) is not None:
                    return fault
            left = self._without_undefined([m for m in group if m.got is not None])
            if self._pair.execution.provider == "openvino":
                left = self._without_non_finite_rows(left)
            else:
                left = self._without_fusion_effects(left)
            if (fault := self._judge.first_fault(left)) is not None:
                return fault
            self._rounded |= {id(_row(mismatch)) for mismatch in left}
        return None

    def _retry_without_undefined_rows(self, failed: RowMismatch) -> RowMismatch | None:
        """An undefined value may set a size or an index, and so fail the whole batch."""
        rows, kept = failed.trial.steps[0], []
        found = kernels.undefined_outputs(self._pair, rows)
        for row, expected, undefined in zip(rows, failed.trial.expected[0], found, strict=True):
            if undefined:
                self._causes[id(row)] = next(iter(undefined.values()))
            else:
                kept.append((row, expected))
        if len(kept) == len(rows):
            return failed
        is_compared = any(expected is not None for _, expected in kept)
        return self._first_fault([Trial.of(failed.trial.purpose, kept)] if is_compared else [])

    def _without_undefined(self, mismatches: Sequence[RowMismatch]) -> list[RowMismatch]:
        """Leave out of each mismatch the outputs that are undefined for its row."""
        left = []
        found = kernels.undefined_outputs(self._pair, [_row(m) for m in mismatches])
        for mismatch, undefined in zip(mismatches, found, strict=True):
            got = {name: a for name, a in (mismatch.got or {}).items() if name not in undefined}
            gap = self._tolerance.worst(got, _expected(mismatch))
            if gap.tolerance_ratio > 1:
                left.append(replace(mismatch, got=got, gap=gap))
            else:
                self._causes[id(_row(mismatch))] = next(iter(undefined.values()))
        return left

    def _without_non_finite_rows(self, mismatches: Sequence[RowMismatch]) -> list[RowMismatch]:
        """Leave out the rows with NaN or infinity on which the graphs agree on onnxruntime.

        Runtimes differ on these, as on Relu(NaN). Their neighbours and all other rows are judged.
        """
        non_finite = [m for m in mismatches if not _is_finite(_row(m) | _expected(m))]
        differing = {id(m) for m in self._without_fusion_effects(non_finite, _NON_FINITE)}
        excused = {id(m) for m in non_finite} - differing
        return [mismatch for mismatch in mismatches if id(mismatch) not in excused]

    def _without_fusion_effects(
        self, mismatches: Sequence[RowMismatch], cause: str = _FUSIONS
    ) -> list[RowMismatch]:
        """Leave out the rows on which the two graphs agree once the runtime fuses nothing.

        A fused kernel may overflow, or lose a NaN, where its separate operators do not.
        """
        if not mismatches:
            return []
        pair, agreeing = self._pair, set()
        with contextlib.suppress(RunError, ShapeMismatch):
            session = Session(pair.original, pair.settings, level="none")
            wanted = [session.run(_row(mismatch)) for mismatch in mismatches]
            del session
            session = Session(pair.batched, pair.settings, level="none")
            batches: dict[int, list[Row]] = {}
            for mismatch, want in zip(mismatches, wanted, strict=True):
                if (key := id(mismatch.trial)) not in batches:
                    whole, expected = session.run(mismatch.feed), mismatch.trial.expected[0]
                    batches[key] = self._checker.unbatcher.rows(whole, expected)
                got = {name: batches[key][mismatch.row or 0][name] for name in mismatch.got or {}}
                fits = all(array.shape == want[name].shape for name, array in got.items())
                if fits and self._tolerance.worst(got, want).tolerance_ratio <= 1:
                    agreeing.add(id(mismatch))
                    self._causes[id(_row(mismatch))] = cause
        return [mismatch for mismatch in mismatches if id(mismatch) not in agreeing]


def _is_finite(row: Row) -> bool:
    return all(np.isfinite(array).all() for array in row.values() if array.dtype.kind == "f")


def _row(mismatch: RowMismatch) -> Row:
    return mismatch.trial.steps[0][mismatch.row or 0]


def _expected(mismatch: RowMismatch) -> Row:
    return mismatch.trial.expected[0][mismatch.row or 0] or {}


def _only_its_row_compared(fault: RowMismatch) -> RowMismatch:
    """Make the other rows neighbours, so that a replay does not fail on one that was accepted."""
    if fault.row is None:
        return fault
    expected = [r if k == fault.row else None for k, r in enumerate(fault.trial.expected[0])]
    return replace(fault, trial=replace(fault.trial, expected=[expected]))
