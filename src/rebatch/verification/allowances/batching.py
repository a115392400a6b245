"""Under a budget, a row may differ from the same file's result for it at batch 1.

A kernel may round differently at another batch size. A quantiser turns that into a whole step, and
the next ones spread it, until the row has moved about as far as the lower precision moves it
anyway. So the size of a difference cannot tell rounding from rows that mix. Their causes can:
rounding stays the same when the other rows of the batch are replaced, and mixing does not.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rebatch.graph import instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification.allowances.base import Allowance, Excuse
from rebatch.verification.case import Case
from rebatch.verification.compare import Tolerance, same_shapes, same_values
from rebatch.verification.faults import Difference
from rebatch.verification.trials import Results

_MIXES = "depends on the other rows"
DIFFERS = "differs from the same file's result at batch 1 by more than rounding"
_ALL_PAIRS_UP_TO = 128  # in a larger batch, fewer sets of rows are replaced
_NUDGE, _TRIES = 0.01, 24

RunRows = Callable[[Sequence[Row], Results], list[Row]]


class Batching(Allowance):
    name = "batching"
    bound = 1.0  # `is_too_far` sets the real one, from the file's own errors at batch 1
    wording = (
        "differ from their results at batch 1, because kernels round differently at another size. "
        "None depends on the other rows"
    )
    holds_in_any_batch = False

    def __init__(
        self,
        case: Case,
        tolerance: Tolerance,
        run: RunRows,
        is_too_far: Callable[[Difference], bool],
    ) -> None:
        super().__init__(case, tolerance)
        self._run, self._is_too_far = run, is_too_far

    def test(self, differences: Sequence[Difference]) -> Iterator[Excuse | None]:
        """A difference that is refused gets the reason in its `gap`."""
        for _, of_one_batch in itertools.groupby(differences, lambda d: id(d.trial)):
            batch = list(of_one_batch)
            try:
                mixed = self._mixed(batch)
            except (RunError, ShapeMismatch):  # the batch ran beside its first neighbours
                mixed = batch[0]
            for difference in batch:
                if difference is mixed or (mixed is None and self._is_too_far(difference)):
                    problem = _MIXES if difference is mixed else DIFFERS
                    difference.gap = replace(difference.gap, problem=problem)
                    yield None
                else:
                    yield Excuse(dict.fromkeys(difference.got, 0.0))

    def _mixed(self, batch: Sequence[Difference]) -> Difference | None:
        """Return a row whose result changes when other rows are replaced, at the same size."""
        trial = batch[0].trial
        worst = max(batch, key=lambda difference: difference.gap.tolerance_ratio).row or 0
        for kept in _subsets(trial.size, worst):
            if watched := [difference for difference in batch if difference.row in kept]:
                copies = trial.keeping([k if k in kept else worst for k in range(trial.size)])
                results = self._run(copies.steps[0], copies.compared(0))
                for d in watched:
                    if not self.tolerance.worst(d.got, results[d.row or 0]).is_within:
                        is_routing = self.case.kept(_selects_rows) and self._follows_branches(d)
                        return None if is_routing else d
        return None

    def _follows_branches(self, difference: Difference) -> bool:
        """Whether every other row can change without changing one bit of this row's result.

        A file may run a branch on only the rows that take it. They then set the size of that
        smaller batch, and so the rounding, but their values have no effect.
        """
        rows, wanted = list(difference.batch), difference.to_replay().compared(0)
        ordinary = (row for pool in self.case.pools for row, _ in pool.samples)
        donors, at = [row for row in ordinary if same_shapes(row, rows[0])], difference.row or 0
        for k in sorted(set(range(len(rows))) - {at}):
            for donor in itertools.islice(itertools.cycle(donors or rows), k, k + _TRIES):
                if (changed := self._changed(rows[k], donor)) is None:
                    continue
                with contextlib.suppress(RunError, ShapeMismatch):
                    got = self._run([*rows[:k], changed, *rows[k + 1 :]], wanted)[at]
                    if all(same_values(got[name], array) for name, array in difference.got.items()):
                        rows[k] = changed
                        break
            else:
                return False
        return True

    def _changed(self, row: Row, donor: Row) -> Row | None:
        """Fractions move too little to take another branch. All other values are the donor's."""
        changed, pair = dict(row), self.case.pair
        for name, array in row.items():
            if pair.axes[name] != "shared":
                changed[name] = donor[name]
            if pair.axes[name] != "shared" and is_float(array.dtype):
                with np.errstate(all="ignore"):
                    moved = array * (1 + _NUDGE * pair.sampler.rng.standard_normal(array.shape))
                    is_switch = (array == np.round(array)) & (np.abs(array) < 256)
                    changed[name] = np.where(is_switch, donor[name], moved).astype(array.dtype)
        is_same = all(same_values(changed[name], array) for name, array in row.items())
        return None if is_same else changed


def _selects_rows(case: Case) -> bool:
    graph = instrument.open_model(case.pair.batched).graph
    nodes = filter(None, (value.producer() for value in dependents(graph, graph.inputs)))
    return any(node.op_type == "NonZero" for node in queries.nested(dict.fromkeys(nodes)))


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
