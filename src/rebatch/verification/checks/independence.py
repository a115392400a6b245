"""Batches which show whether a row's result depends on the other rows."""

from __future__ import annotations

import numpy as np

from rebatch.verification.case import Case
from rebatch.verification.compare import same_shapes
from rebatch.verification.effort import largest_batch
from rebatch.verification.trials import Trial, accepted


def trials(case: Case) -> list[Trial]:
    """Put the same rows in another order, among other rows, and beside huge and NaN rows."""
    if case.pair.one_row:
        return []
    scenario, pool = case.main.scenario, case.main.samples
    size = min(5, max(largest_batch(scenario.cost), 3))
    rows, (last, usual) = pool[:size], pool[:size][-1]
    planned = [Trial.of("", rows), Trial.of("with the rows permuted", [*rows[2:], *rows[1::-1]])]
    planned.append(Trial.of("with the other rows replaced", [rows[0], *pool[1 - size :]]))
    free = [x for x in scenario.inputs if x.name not in scenario.shared and x.unconstrained.any()]
    for purpose, factor in (("beside very large rows", 1e4), ("beside rows of NaN", np.nan)):
        neighbour = dict(last)
        for x in free:
            with np.errstate(all="ignore"):
                scaled = np.where(x.unconstrained, last[x.name] * factor, last[x.name])
                neighbour[x.name] = scaled.astype(x.dtype)
        samples = accepted(case.original(), [neighbour]) if free else []
        if any(same_shapes(result, usual) for _, result in samples):
            planned.append(Trial.of(purpose, [(neighbour, None), *rows[:2], (neighbour, None)]))
    return planned
