"""Under a budget, most rows of each *kind* must be within it: of each scale, size, branch or limit.

Rounding moves a few rows of each kind far, while a fault moves most rows of its kind.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from rebatch.graph.tolerances import is_float, magnitudes_of
from rebatch.runtime.arrays import Row
from rebatch.verification.allowances.kernel import Kernel
from rebatch.verification.allowances.magnified import Magnified
from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.faults import Difference, Fault
from rebatch.verification.measures.judge import Judge
from rebatch.verification.measures.tally import Tally
from rebatch.verification.trials import Trial

_FEWEST_ROWS = 3  # of a kind, for a majority to mean anything
_EXAMINED_ROWS = 9  # of a kind that is over the budget, by the allowances


def first_over_budget(case: Case, check: Check[Trial], rows: Iterable[Difference]) -> Fault | None:
    """Each of `rows` has the file's result and the original's, whether or not they differ."""
    distances = case.distances
    check = replace(check, allowances=(Kernel, Magnified), is_extreme=True)
    judge = Judge(case, check, distances.tolerance)
    known: dict[tuple[int, str], float] = {}
    for own in _kinds(case, rows):
        for name in distances.outputs:
            for row in own:
                if (key := (id(row.got), name)) not in known:
                    known[key] = distances.of(name, row.got, row.want)
            over = [row for row in own if known[id(row.got), name] > distances.limit(name)]
            if 2 * len(over) > len(own) and (fault := _fault(case, judge, name, over, len(own))):
                return fault
    case.kept(Tally).add(judge.tally)
    return None


def _kinds(case: Case, rows: Iterable[Difference]) -> list[list[Difference]]:
    """The distinct rows of each kind that has enough. A row is of several kinds."""
    kinds: dict[Hashable, dict[int, Difference]] = defaultdict(dict)
    traits: dict[int, tuple[Hashable, list[Hashable]]] = {}  # a row comes in many batches
    for row in rows:
        if id(row.fed) not in traits:
            traits[id(row.fed)] = _traits(case, row.fed)
        scenario, ranges = traits[id(row.fed)]
        is_alone = row.trial.size == 1
        for kind in (is_alone, row.trial.size, *((is_alone, one) for one in ranges)):
            kinds[row.trial.purpose, scenario, kind].setdefault(id(row.fed), row)
    return [list(kind.values()) for kind in kinds.values() if len(kind) >= _FEWEST_ROWS]


def _traits(case: Case, row: Row) -> tuple[Hashable, list[Hashable]]:
    """A key for a row's shared values and shapes, and one for each range that its values reach."""
    own = {name: array for name, array in row.items() if name not in case.shared} or row
    shared = tuple(id(array) for name, array in row.items() if name not in own)
    decades = {name: round(math.log10(size)) for name, size in _largest(own).items() if size}
    ranges: list[Hashable] = [max(decades.values(), default=None)]
    for name, decade in decades.items():  # the rows in which this input goes at least so far
        ranges += [(name, reached) for reached in (*range(1, decade + 1), *range(decade, -1))]
    return (shared, tuple(array.shape for array in own.values())), ranges


def _largest(row: Row) -> dict[str, float]:
    return {n: magnitudes_of(a).max(initial=0) for n, a in row.items() if is_float(a.dtype)}


def _fault(
    case: Case, judge: Judge, name: str, over: Sequence[Difference], count: int
) -> Fault | None:
    distances, examined = case.distances, []
    for row in over[:: math.ceil(len(over) / _EXAMINED_ROWS)]:
        gap = distances.tolerance.gap(name, row.got[name], row.want[name])
        examined.append(replace(row, got={name: row.got[name]}, gap=gap))
    left = judge.unexcused(examined)
    if 2 * len(over) * len(left) <= count * len(examined):
        return None
    left.sort(key=lambda row: distances.of(name, row.got, row.want))
    middle = left[len(left) // 2]
    size = distances.of(name, middle.got, middle.want)
    amount = f"its error is {size:.3g}, but {distances.stated_error}"
    if name in distances.discrete:
        limit = distances.max_flips
        amount = f"a fraction of {size:.3g} of its values differ, but max_flips is {limit:g}"
    largest = max(_largest(middle.fed).values(), default=0)
    like = middle.trial.purpose or f"with values up to {largest:.3g}"
    cause = (
        f"output {name!r} is over the budget in {len(over)} of {count} rows of one kind: at batch "
        f"{middle.trial.size}, row {middle.row}, {like}, {amount}"
    )
    return Fault(cause, middle, is_over_budget=True)
