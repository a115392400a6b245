"""Trials which check that a row's result does not depend on the other rows of its batch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from rebatch.runtime.session import RunError, Session
from rebatch.sampling.scenario import Scenario
from rebatch.verification.trials import Sample, Trial


def plan(original: Session, scenario: Scenario, pool: Sequence[Sample]) -> list[Trial]:
    """Put the same rows in another order, among other rows, and beside huge and NaN rows."""
    rows = list(pool[:5])
    trials = [Trial.of("", rows), Trial.of("with the rows permuted", [*rows[2:], *rows[1::-1]])]
    trials.append(Trial.of("with the other rows replaced", [rows[0], *pool[-4:]]))
    for purpose, factor in (("beside very large rows", 1e4), ("beside rows of NaN", np.nan)):
        neighbour = dict(rows[-1][0])
        with np.errstate(all="ignore"):
            for x in scenario.inputs:
                if x.name not in scenario.shared and x.unconstrained.any():
                    values = neighbour[x.name]
                    neighbour[x.name] = np.where(x.unconstrained, values * factor, values).astype(
                        x.dtype
                    )
        with contextlib.suppress(RunError):
            if any(neighbour[name] is not array for name, array in rows[-1][0].items()):
                result = original.run(neighbour)
                if all(array.shape == rows[0][1][name].shape for name, array in result.items()):
                    trials.append(
                        Trial.of(purpose, [(neighbour, None), *rows[:2], (neighbour, None)])
                    )
    return trials
