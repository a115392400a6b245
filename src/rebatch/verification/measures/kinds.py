"""Under a budget, most rows of each *kind* must be within it: of each scale, size, branch or limit.

Rounding moves a few rows of each kind far, while a fault moves most rows of its kind.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from rebatch.graph.tolerances import is_float, magnitudes_of
from rebatch.runtime.arrays import Row
from rebatch.verification.allowances.kernel import Kernel
from rebatch.verification.allowances.magnified import Magnified
from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.distance import Distances
from rebatch.verification.faults import Difference, Fault
from rebatch.verification.measures.judge import Judge
from rebatch.verification.measures.tally import Tally
from rebatch.verification.trials import Trial

_FEWEST_ROWS = 3  # of a kind, for a majority to mean anything
_EXAMINED_ROWS = 9  # of a kind that is over the budget, by the allowances


def first_over_budget(case: Case, check: Check[Trial], rows: Iterable[Difference]) -> Fault | None:
    """Each of `rows` has the file's result and the original's, whether or not they differ."""
    distances = case.kept(Distances)
    kinds: dict[Hashable, dict[int, Difference]] = defaultdict(dict)
    for row in rows:
        for kind in _kinds(case, row):
            kinds[kind].setdefault(id(row.fed), row)
    allowances = [kind(case, distances.tolerance) for kind in (Kernel, Magnified)]
    judge = Judge(case, replace(check, is_extreme=True), distances.tolerance, allowances)
    known: dict[tuple[int, str], float] = {}
    for own in (list(kind.values()) for kind in kinds.values() if len(kind) >= _FEWEST_ROWS):
        for name in distances.outputs:
            for row in own:
                if (key := (id(row.got), name)) not in known:
                    known[key] = distances.of(name, row.got, row.want)
            over = [row for row in own if known[id(row.got), name] > distances.limit(name)]
            if 2 * len(over) > len(own) and (fault := _fault(case, judge, name, over, len(own))):
                return fault
    case.kept(Tally).add(judge.tally)
    return None


def _kinds(case: Case, row: Difference) -> Iterator[Hashable]:
    trial, own = row.trial, {n: a for n, a in row.fed.items() if case.pair.axes[n] != "shared"}
    own = own or row.fed
    shared = tuple(id(array) for name, array in row.fed.items() if name not in own)
    kind = trial.purpose, shared, tuple(array.shape for array in own.values())
    yield from ((kind, trial.size == 1), (kind, trial.size))
    decades = {name: round(math.log10(size)) for name, size in _largest(own).items() if size}
    yield kind, trial.size == 1, max(decades.values(), default=None)
    for name, decade in decades.items():  # the rows in which this input goes at least so far
        for reached in (*range(1, decade + 1), *range(decade, -1)):
            yield kind, trial.size == 1, name, reached


def _largest(row: Row) -> dict[str, float]:
    return {n: magnitudes_of(a).max(initial=0) for n, a in row.items() if is_float(a.dtype)}


def _fault(
    case: Case, judge: Judge, name: str, over: Sequence[Difference], count: int
) -> Fault | None:
    distances = case.kept(Distances)
    examined = [
        replace(
            row,
            got={name: row.got[name]},
            gap=distances.tolerance.gap(name, row.got[name], row.want[name]),
        )
        for row in over[:: math.ceil(len(over) / _EXAMINED_ROWS)]
    ]
    left = judge.unexcused(examined)
    if 2 * len(over) * len(left) <= count * len(examined):
        return None
    left.sort(key=lambda row: distances.of(name, row.got, row.want))
    middle = left[len(left) // 2]
    size = distances.of(name, middle.got, middle.want)
    amount = (
        f"a fraction of {size:.3g} of its values differ, but max_flips is {distances.max_flips:g}"
    )
    if name in distances.continuous:
        limit = "max_error" if case.pair.settings.max_error else "the tolerance"
        amount = f"its error is {size:.3g}, but {limit} is {distances.max_error:g}"
    largest = max(_largest(middle.fed).values(), default=0)
    like = middle.trial.purpose or f"with values up to {largest:.3g}"
    return Fault.saying(
        f"output {name!r} is over the budget in {len(over)} of {count} rows of one kind: at batch "
        f"{middle.trial.size}, row {middle.row}, {like}, {amount}",
        middle,
        is_over_budget=True,
    )
