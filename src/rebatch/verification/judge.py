"""Separate real faults from rows that differ only by rounding, and count the latter."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Sequence

from rebatch.results import Accepted, Verification
from rebatch.runtime.session import RunError
from rebatch.sampling.pair import ModelPair
from rebatch.verification import locate
from rebatch.verification.checker import RowChecker
from rebatch.verification.compare import Tolerance
from rebatch.verification.explain import Explainer, Explanation
from rebatch.verification.mismatch import RowMismatch
from rebatch.verification.probes import loop_values
from rebatch.verification.probes.discontinuities import find_discontinuities

_EXPLAINED_AT_ONCE = 64


class Judge:
    """A row outside the tolerance is a *mismatch*, and a *fault* unless rounding explains it."""

    def __init__(
        self, pair: ModelPair, tolerance: Tolerance, checker: RowChecker, result: Verification
    ) -> None:
        self._pair, self._tolerance, self._checker, self._result = pair, tolerance, checker, result

    def first_fault(self, mismatches: Sequence[RowMismatch]) -> RowMismatch | None:
        """Return the first mismatch that rounding does not explain. Count those that it does."""
        result = self._result
        if failed_batches := [mismatch for mismatch in mismatches if mismatch.got is None]:
            return failed_batches[0]
        explained: dict[Hashable, Explanation | None] = {}
        flips_by_stream: dict[tuple[int, int | None], int] = {}
        for position, mismatch in enumerate(mismatches):
            # After a flip the two models have different states, so later steps cannot be compared.
            if flips_by_stream.get(mismatch.stream):
                self._note_difference(result.flipped, mismatch)
                continue
            if mismatch.fingerprint not in explained:
                waiting = (m for m in mismatches[position:] if not flips_by_stream.get(m.stream))
                explained |= self._explain_next(waiting, explained)
            explanation = explained[mismatch.fingerprint]
            self._checker.record(
                mismatch.trial.size, explanation.gap if explanation else mismatch.gap
            )
            if not explanation:
                return mismatch
            accepted = result.flipped if explanation.flips else result.ill_conditioned
            accepted.rows += 1
            self._note_difference(accepted, mismatch)
            result.boundary_flips += explanation.flips
            result.ill_conditioned_rows += (
                not explanation.flips and mismatch.stream not in flips_by_stream
            )
            flips_by_stream[mismatch.stream] = explanation.flips
        return None

    def _note_difference(self, accepted: Accepted, mismatch: RowMismatch) -> None:
        """Keep the largest difference from the original, in whichever output it lies."""
        want = mismatch.trial.expected[mismatch.step][mismatch.row or 0] or {}
        for name, got in (mismatch.got or {}).items():
            error = self._tolerance.gap(name, got, want[name]).error
            if error > accepted.max_abs_diff:
                accepted.max_abs_diff, accepted.output = error, name

    def _explain_next(
        self, mismatches: Iterable[RowMismatch], done: Container[Hashable]
    ) -> dict[Hashable, Explanation | None]:
        """Explain the next few distinct mismatches, stopping at one that has no explanation.

        Only a few are taken because most rows of a quantised network have a flip, and the
        intermediate values of all of them would not fit in memory.
        """
        pair = self._pair
        distinct: dict[Hashable, RowMismatch] = {}
        for mismatch in mismatches:
            if len(distinct) < _EXPLAINED_AT_ONCE and mismatch.fingerprint not in done:
                distinct[mismatch.fingerprint] = distinct.get(mismatch.fingerprint, mismatch)
        input_names = [site.input_name for site in find_discontinuities(pair.model)]
        names = input_names and [*input_names, *pair.interface.outputs]
        batched_values = locate.batched_values(pair, list(distinct.values()), names)
        turns = loop_values.batched_turns(pair, list(distinct.values()))
        batched_values = [outer | inner for outer, inner in zip(batched_values, turns, strict=True)]
        try:
            explainer = Explainer(pair, self._tolerance)
        except RunError:
            return dict.fromkeys(distinct)
        found: dict[Hashable, Explanation | None] = {}
        for (fingerprint, mismatch), values in zip(distinct.items(), batched_values, strict=True):
            found[fingerprint] = explainer.explain(mismatch, values)
            if found[fingerprint] is None:
                break
        return found
