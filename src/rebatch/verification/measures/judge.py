"""Run trials, collect the rows that are outside the tolerance, and put them to the allowances."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator, Sequence

from rebatch.runtime.arrays import Row, row_bytes
from rebatch.runtime.faults import OutOfMemoryError, RunError
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification.allowances.base import Allowance, Excuse
from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.compare import Gap, Tolerance, are_identical
from rebatch.verification.effort import KEPT_BYTES
from rebatch.verification.faults import Difference
from rebatch.verification.measures.tally import Tally
from rebatch.verification.trials import Results, Trial

# Differences go to the allowances a few at a time. An obvious fault is then reported early, and a
# large model's probes are not loaded again for each row.
_FIRST_GROUP, _LARGEST_GROUP = 2, 64
# Once a row of a rollout is this many times the tolerance away, its later steps are not compared.
_DIVERGED_RATIO = 30

Granted = list[tuple[Allowance, Excuse]]


class Judge:
    """Judges the trials of one check. `tally` then holds what was compared and allowed."""

    def __init__(self, case: Case, check: Check[Trial], tolerance: Tolerance) -> None:
        self._case, self._check, self._tolerance = case, check, tolerance
        self.allowances = [kind(case, tolerance) for kind in check.allowances]
        self.tally = Tally(case, check.is_extreme)
        self._whole = True
        self.sizes_in_shares: set[int] = set()  # their trials run twice
        self._known: dict[Hashable, Granted] = {}
        self._flipped: dict[Hashable, Granted] = {}  # by stream

    def first_unexcused(self, trials: Sequence[Trial]) -> Difference | None:
        """A file that may run in shares is run both ways.

        Small shares would hide rows that mix, and other programs give the file whole batches.
        """
        # Small batches run first, but size 1 runs after size 2, because a batch of one does not
        # show which axis of an output is the batch axis.
        ordered = sorted(trials, key=lambda trial: trial.size if trial.size > 1 else 2.5)
        rows = len({id(row) for trial in trials for step in trial.steps for row in step})
        divided = self._for_shares(ordered)
        self.sizes_in_shares = {trial.size for trial in divided}
        for whole, chosen in ((True, ordered), (False, divided)):
            self._whole, self._flipped = whole, {}
            for group in _in_groups(d for trial in chosen for d in self.differences(trial)):
                if unexcused := self.unexcused(group, stops=True):
                    return unexcused[0]
                if self.tally.is_hopeless(rows):  # each further row would cost a dozen runs
                    return None
        return None

    def _for_shares(self, ordered: list[Trial]) -> list[Trial]:
        """Left to itself the runner divides only large batches, so the largest plain ones do."""
        pair = self._case.pair
        if not pair.share_axes or not ordered:
            return []
        if pair.execution.shares:
            return ordered
        sizes = {ordered[-1].size, *(pair.settings.batch_sizes or ())} - {1}
        return [trial for trial in ordered if self._check.always and trial.size in sizes]

    def run(self, rows: Sequence[Row], wanted: Results) -> list[Row]:
        session = self._case.batched(self._whole, self._check.fixed_shapes)
        return self._case.run_rows(session, rows, wanted)

    def unexcused(self, group: Sequence[Difference], stops: bool = False) -> list[Difference]:
        """The differences that no allowance covers. If it `stops`, only the first is certain."""
        if failed := [difference for difference in group if difference.row is None]:
            return failed
        # A stream's worst step waits for its first, which may turn out to have flipped.
        firsts = list({d.stream: d for d in reversed(group)}.values())[::-1]
        left = self._unexcused(firsts, stops)
        if not left and len(firsts) < len(group):
            return self._unexcused([d for d in group if d not in firsts], stops)
        return left

    def _unexcused(self, group: Sequence[Difference], stops: bool) -> list[Difference]:
        keys = {d: d.fingerprint for d in group}
        outside = {
            d: [gap for gap in self._tolerance.gaps(d.got, d.want) if not gap.is_within]
            for d in group
        }
        granted = {d: self._flipped.get(d.stream) or self._known.get(keys[d]) or [] for d in group}
        left = [d for d in group if not granted[d]]
        for allowance in self.allowances:
            waiting, left = left, []
            for difference, excuse in zip(waiting, allowance.test(waiting), strict=False):
                if excuse is not None:
                    granted[difference].append((allowance, excuse))
                    got = {n: a for n, a in difference.got.items() if n not in excuse.sizes}
                    difference.got = got
                    difference.gap = self._tolerance.worst(got, difference.want)
                if not difference.gap.is_within:
                    left.append(difference)
                    if stops and allowance is self.allowances[-1]:
                        compared = difference.history[-1], difference.gap
                        self.tally.count(difference.trial, [compared])
                        return left
        for difference in group:
            if difference not in left:
                self._accept(difference, keys[difference], granted[difference], outside[difference])
        return left

    def _accept(
        self, difference: Difference, key: Hashable, granted: Granted, gaps: Sequence[Gap]
    ) -> None:
        # After a flip the two models have different states, so later steps cannot be compared.
        is_after_flip = difference.stream in self._flipped
        self.tally.allow(difference, granted, gaps, is_counted=not is_after_flip)
        if any(excuse.flips for _, excuse in granted):
            self._flipped[difference.stream] = granted
        if granted[-1][0].holds_in_any_batch and not is_after_flip:
            self._known[key] = granted

    def differences(self, trial: Trial, outputs: Container[str] | None = None) -> list[Difference]:
        """For each row that differs in the `outputs`, its first such step and its worst step.

        Both are needed, because rounding may explain the start of a drift but not its end.
        """
        case = self._case
        first: dict[int, Difference] = {}
        worst: dict[int, Difference] = {}
        right: list[tuple[Row, Gap]] = []
        steps, compared = 0, outputs or case.pair.interface.outputs.keys() - case.random
        judged: dict[int, tuple[Row, Gap]] = {}  # in this step, by the id of the original's result

        def gap_of(got: Row, want: Row) -> Gap:
            """A large batch repeats the rows of its pool, and mostly their results bit for bit."""
            earlier = judged.get(id(want))
            if not earlier or not are_identical(got, earlier[0]):
                earlier = judged[id(want)] = got, self._tolerance.worst(got, want)
            return earlier[1]

        def run(rows: list[Row], wanted: Results) -> list[Row]:
            nonlocal steps
            steps += 1
            judged.clear()
            return self.run(rows, wanted)

        try:
            for step, k, fed, want, result, batch in case.play(trial, run):
                ratio = worst[k].gap.tolerance_ratio if k in worst else 1
                if result is None or ratio > _DIVERGED_RATIO:
                    continue
                got = {name: array for name, array in result.items() if name in compared}
                if (gap := gap_of(got, want)).tolerance_ratio > ratio:
                    got = {name: array.copy() for name, array in got.items()}
                    worst[k] = Difference(trial, step, k, gap, batch, fed, want, got)
                    first.setdefault(k, worst[k])
                elif gap.is_within:
                    right.append((trial.steps[step][k], gap))
        except (OutOfMemoryError, MemoryError):
            if trial.size <= 3:
                raise
            case.note(f"Not checked, for lack of memory: batch {trial.size}.")
            return []
        except (RunError, ShapeMismatch) as error:
            return self._without_spoilers(Difference.of_error(trial, error, max(steps - 1, 0)))
        finally:
            self.tally.count(trial, right)
        return [*first.values(), *(d for k, d in worst.items() if d is not first[k])]

    def _without_spoilers(self, failed: Difference) -> list[Difference]:
        trial = failed.trial
        for allowance in self.allowances:
            if spoilers := allowance.spoilers(trial):
                for k in spoilers.keys() - trial.neighbours:
                    excuse = Excuse({}, cause=spoilers[k])
                    self.tally.allow(Difference(trial, 0, k, failed.gap), [(allowance, excuse)], [])
                rest = trial.keeping([k for k in range(trial.size) if k not in spoilers])
                return self.differences(rest) if len(rest.neighbours) < rest.size else []
        return [failed]


def _in_groups(differences: Iterable[Difference]) -> Iterator[list[Difference]]:
    group: list[Difference] = []
    size, most = 0, _FIRST_GROUP
    for difference in differences:
        group.append(difference)
        size += row_bytes(difference.got) + row_bytes(difference.want)
        if difference.row is None or len(group) >= most or size > KEPT_BYTES // 2:
            yield group
            group, size, most = [], 0, min(4 * most, _LARGEST_GROUP)
    if group:
        yield group
