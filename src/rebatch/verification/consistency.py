"""The second verdict under a budget: the file at each batch size against itself at batch 1.

A kernel may round differently at another batch size. A quantiser turns that into a whole step, and
the next ones spread it, until the row has moved about as far as the lower precision moves it
anyway. So the size of a difference cannot tell rounding from rows that mix. Their causes can:
rounding stays the same when the other rows of the batch are replaced, and mixing does not.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rebatch.graph import draws, instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.tolerances import default_rtols, is_float
from rebatch.runtime.arrays import Row
from rebatch.runtime.opening import AnySession
from rebatch.runtime.session import RunError
from rebatch.sampling.pair import ModelPair
from rebatch.signature.axes import lengths_name
from rebatch.signature.rows import join
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification import provider
from rebatch.verification.checker import RowChecker
from rebatch.verification.compare import Gap, Tolerance
from rebatch.verification.leeway import Leeway, is_lost
from rebatch.verification.mismatch import RowMismatch
from rebatch.verification.trials import Sample, Trial

_MIXES = "depends on the other rows"
_DIFFERS = "differs from the same file's result at batch 1 by more than rounding"
_ALL_PAIRS_UP_TO = 128  # in a larger batch, fewer sets of rows are replaced
_ROWS_FOR_A_MAJORITY = 20
_OUTLIER_SHARE, _OUTLIER_WITNESSES = 0.01, 4
_NUDGE, _NUDGES = 0.01, 3


class ConsistencyCheck:
    """`checker` holds the figures of each batch size afterwards, and the counts are for notes."""

    def __init__(self, pair: ModelPair) -> None:
        self._pair = pair
        self._skipped = draws.random_outputs(pair.model, pinned=True)
        self._tolerance = Tolerance(default_rtols(pair.model.graph), pair.settings, ())
        self.checker = RowChecker(pair, self._tolerance, self._skipped)
        # These are by the id of a row.
        self._original: dict[int, Row] = {}
        self._alone: dict[int, Sample] = {}
        self._outliers: set[int] = set()
        self._unusual: dict[int, list[RowMismatch]] = collections.defaultdict(list)  # by size
        self._witnesses: list[Sample] = []
        self.leeway: Leeway | None = None  # after a fault, the one that its row exceeds
        self.rounded_rows = self.lost_rows = 0

    def find_fault(
        self, ordinary: Sequence[Trial], extreme: Sequence[Trial] = (), leeway: Leeway | None = None
    ) -> RowMismatch | None:
        """`extreme` rows only have to be independent. A replay gives the `leeway` it saved."""
        ordinary = [batch for trial in ordinary for batch in _as_batches(trial)]
        if (fault := self._run_alone(ordinary, extreme)) is not None:
            return fault
        rows = {id(row) for trial in ordinary for row in trial.steps[0]}
        samples = [sample for key, sample in self._alone.items() if key in rows]
        results = [(alone, self._original[id(row)]) for row, alone in samples]
        self.leeway = leeway or Leeway.of(self._pair, self._tolerance, results)
        self._witnesses = [] if leeway else samples
        if fault := self._first_fault(ordinary, self._pair, self.checker) or self._worse_size():
            return fault
        fixed = replace(self._pair, fixed_shapes=True)
        for trials in provider.to_repeat_with_fixed_shapes(fixed, ordinary):
            if fault := self._first_fault(trials, fixed):
                return fault
        self.leeway = Leeway({})
        return self._first_fault(extreme, self._pair)

    def _run_alone(self, ordinary: Sequence[Trial], extreme: Sequence[Trial]) -> RowMismatch | None:
        session, outputs = self._pair.open_batched(), self._pair.batched_interface.outputs
        is_ragged = any(lengths_name(name) in outputs for name in outputs)
        # A batch of one does not show which axis of an output is the batch axis.
        for trial in sorted((t for t in ordinary if t.size > 1), key=lambda t: t.size)[:1]:
            with contextlib.suppress(RunError, ShapeMismatch):
                self._run(session, trial.steps[0], trial.expected[0])
        for k, trial in enumerate([*ordinary, *extreme]):
            for row, want in zip(trial.steps[0], trial.expected[0], strict=True):
                if want is None or id(row) in self._original:
                    continue
                self._original[id(row)] = want
                try:
                    (got,) = self._run(session, [row], [want])
                except (RunError, ShapeMismatch) as error:
                    if is_ragged and isinstance(error, ShapeMismatch):
                        continue  # an error has changed a length, which is for the first verdict
                    gap = Gap(getattr(error, "output", ""), problem=str(error))
                    return RowMismatch(Trial.of(trial.purpose, [(row, want)]), 0, None, gap)
                self._alone[id(row)] = row, got
                self.lost_rows += k >= len(ordinary) and any(
                    is_float(array.dtype) and is_lost(got[name], array)
                    for name, array in want.items()
                )
        return None

    def _first_fault(
        self, trials: Sequence[Trial], pair: ModelPair, checker: RowChecker | None = None
    ) -> RowMismatch | None:
        """Without a `checker`, the rows are left out of the figures."""
        checker = checker or RowChecker(pair, self._tolerance, self._skipped)
        checker.unbatcher = self.checker.unbatcher
        against_itself = [
            Trial.of(trial.purpose, [self._alone.get(id(r), (r, None)) for r in trial.steps[0]])
            for trial in trials
            if any(id(row) in self._alone for row in trial.steps[0])
        ]
        for group in checker.mismatch_groups(against_itself):
            by_trial = collections.defaultdict(list)
            for mismatch in group:
                if mismatch.got is None:
                    return mismatch
                by_trial[id(mismatch.trial)].append(mismatch)
            if by_trial and (fault := self._examine(pair, by_trial.values())) is not None:
                checker.record(fault.trial.size, fault.gap)
                return fault
            for mismatch in group:
                checker.record(mismatch.trial.size, Gap(""))
            self.rounded_rows += len(group)
        return None

    def _examine(self, pair: ModelPair, batches: Iterable[list[RowMismatch]]) -> RowMismatch | None:
        """Each list holds the rows of one batch that differ from their results at batch 1."""
        session = pair.open_batched()
        for differing in batches:
            differing.sort(key=lambda mismatch: -mismatch.gap.tolerance_ratio)
            try:
                fault = self._mixing(session, differing) or self._too_far(session, differing)
            except (RunError, ShapeMismatch):
                fault = _saying(differing[0], _MIXES)  # the batch ran beside its first neighbours
            if fault is not None:
                return fault
        return None

    def _mixing(self, session: AnySession, differing: Sequence[RowMismatch]) -> RowMismatch | None:
        """Return a row whose result changes when other rows are replaced, at the same size."""
        trial, worst = differing[0].trial, differing[0].row or 0
        for kept in _subsets(trial.size, worst):
            if watched := [mismatch for mismatch in differing if mismatch.row in kept]:
                places = [k if k in kept else worst for k in range(trial.size)]
                rows = [trial.steps[0][k] for k in places]
                results = self._run(session, rows, [trial.expected[0][k] for k in places])
                for mismatch in watched:
                    if not self._repeats(mismatch, results) and not (
                        self._selects_rows and self._ignores_nudges(session, mismatch)
                    ):
                        return _saying(mismatch, _MIXES)
        return None

    @functools.cached_property
    def _selects_rows(self) -> bool:
        """Whether the file runs parts of itself on only those rows that need them.

        The other rows then set the size of that smaller batch, and with it the rounding.
        """
        graph = instrument.open_model(self._pair.batched).graph
        nodes = filter(None, (value.producer() for value in dependents(graph, graph.inputs)))
        return any(node.op_type == "NonZero" for node in queries.nested(dict.fromkeys(nodes)))

    def _ignores_nudges(self, session: AnySession, mismatch: RowMismatch) -> bool:
        """Whether the row stays put when the others change too little to take another branch."""
        trial, rng = mismatch.trial, self._pair.sampler.rng

        def nudged(row: Row) -> Row:
            changed = dict(row)
            for name, array in row.items():
                if is_float(array.dtype) and self._pair.axes[name] != "shared":
                    with np.errstate(all="ignore"):
                        moved = array * (1 + _NUDGE * rng.standard_normal(array.shape))
                        # Small whole numbers are usually switches.
                        is_switch = (array == np.round(array)) & (np.abs(array) < 256)
                        changed[name] = np.where(is_switch, array, moved).astype(array.dtype)
            return changed

        expected = [r if k == mismatch.row else None for k, r in enumerate(trial.expected[0])]
        for _ in range(_NUDGES):
            rows = [r if k == mismatch.row else nudged(r) for k, r in enumerate(trial.steps[0])]
            with contextlib.suppress(RunError, ShapeMismatch):
                if self._repeats(mismatch, self._run(session, rows, expected)):
                    return True
        return False

    def _too_far(self, session: AnySession, differing: Sequence[RowMismatch]) -> RowMismatch | None:
        """Return an independent row that is further from the original than rounding takes it."""
        assert self.leeway is not None
        for mismatch in differing:
            row, got = _row(mismatch), mismatch.got or {}
            want = self._original[id(row)]
            if self.leeway.usual().exceeded(self._tolerance, got, want):
                self._unusual[mismatch.trial.size].append(mismatch)
            if self.leeway.exceeded(self._tolerance, got, want) and id(row) not in self._outliers:
                self._outliers.add(id(row))
                is_rare = len(self._outliers) <= max(1, _OUTLIER_SHARE * len(self._witnesses))
                if not (is_rare and self._spares_other_rows(session, mismatch)):
                    return _saying(mismatch, _DIFFERS)
        return None

    def _spares_other_rows(self, session: AnySession, mismatch: RowMismatch) -> bool:
        """A rare flip, such as at a Round, belongs to its row. A fault belongs to the place."""
        assert self.leeway is not None
        trial, at, own = mismatch.trial, mismatch.row or 0, _row(mismatch)
        shared = [name for name, axis in self._pair.axes.items() if axis == "shared"]
        others = [
            (row, alone)
            for row, alone in self._witnesses
            if row is not own
            and all(row[name].shape == array.shape for name, array in own.items())
            and all(np.array_equal(row[name], own[name]) for name in shared)
        ][:_OUTLIER_WITNESSES]
        for row, alone in others:
            rows, expected = list(trial.steps[0]), list(trial.expected[0])
            rows[at], expected[at] = row, alone
            got = self._run(session, rows, expected)[at]
            if self.leeway.exceeded(self._tolerance, got, self._original[id(row)]):
                return False
        return bool(others)

    def _worse_size(self) -> RowMismatch | None:
        """Return a row of a batch size at which most rows are worse than is usual at batch 1."""
        assert self.leeway is not None
        for size, unusual in sorted(self._unusual.items()):
            distinct = len({id(_row(mismatch)) for mismatch in unusual})
            is_most = 2 * len(unusual) > self.checker.sizes[size].rows
            if is_most and 2 * distinct > _ROWS_FOR_A_MAJORITY:
                self.leeway = self.leeway.usual()
                return _saying(unusual[0], _DIFFERS)
        return None

    def _repeats(self, mismatch: RowMismatch, results: Sequence[Row]) -> bool:
        again = results[mismatch.row or 0]
        return self._tolerance.worst(mismatch.got or {}, again).tolerance_ratio <= 1

    def _run(
        self, session: AnySession, rows: Sequence[Row], expected: Sequence[Row | None]
    ) -> list[Row]:
        return self.checker.unbatcher.rows(session.run(join(rows, self._pair.axes)), expected)


def _as_batches(trial: Trial) -> list[Trial]:
    """A rollout's first, middle and last step, each with the original's states."""
    steps = sorted({0, len(trial.steps) // 2, len(trial.steps) - 1})
    return [Trial(trial.purpose, [trial.steps[k]], [trial.expected[k]]) for k in steps]


def _subsets(size: int, first: int) -> Iterator[set[int]]:
    """Yield sets of rows to keep: `first` alone, and then halves by one bit of the row's number.

    Any two rows differ in some bit, so each row is seen without each of the others.
    """
    yield {first}
    bits = range((size - 1).bit_length())
    for bit in bits if size <= _ALL_PAIRS_UP_TO else (bits[0], bits[-1]):
        for side in (0, 1):
            if (kept := {k for k in range(size) if k >> bit & 1 == side}) != {first}:
                yield kept


def _row(mismatch: RowMismatch) -> Row:
    return mismatch.trial.steps[0][mismatch.row or 0]


def _saying(mismatch: RowMismatch, problem: str) -> RowMismatch:
    """The fault with its cause, in a trial whose other rows are only neighbours."""
    expected = [r if k == mismatch.row else None for k, r in enumerate(mismatch.trial.expected[0])]
    trial = replace(mismatch.trial, expected=[expected])
    return replace(mismatch, trial=trial, gap=replace(mismatch.gap, problem=problem))
