"""Treat a row as a point that a search may move, within the values that its inputs may take."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.draw import Input
from rebatch.sampling.hazards import Hazards
from rebatch.sampling.scenario import Scenario


class RowSpace:
    """Maps the rows of a scenario to vectors of the elements that may change, and back.

    Shared inputs, strings, inputs with hazards and values that the user lists stay as they are.
    Integers that the graph does not bound stay within those of `rows`.
    """

    def __init__(self, scenario: Scenario, rows: Sequence[Row], hazards: Hazards) -> None:
        self._inputs = [
            x
            for x in scenario.inputs
            if x.name not in scenario.shared
            and x.dtype.kind != "O"
            and hazards.allow_any_value(x.name)
            and not x.spec.choices
        ]
        bounds = [_bounds(x, rows) for x in self._inputs] or [(np.zeros(0),) * 3]
        low, high, is_whole = (np.concatenate(side) for side in zip(*bounds, strict=True))
        self._is_free = low < high
        self._low, self._high = low[self._is_free], high[self._is_free]
        self.is_whole: Array = is_whole[self._is_free].astype(bool)

    def point(self, row: Row) -> Array:
        return self._flattened(row)[self._is_free]

    def moved(self, row: Row, point: Array) -> Row:
        """A copy of `row` at the allowed point that is nearest to `point`."""
        values, result = self._flattened(row), dict(row)
        rounded = np.where(self.is_whole, np.round(point), point)
        values[self._is_free] = np.clip(np.nan_to_num(rounded), self._low, self._high)
        for x in self._inputs:
            own, values = np.split(values, [row[x.name].size])
            result[x.name] = own.astype(x.dtype).reshape(x.shape)
        return result

    def _flattened(self, row: Row) -> Array:
        return np.concatenate([[], *(row[x.name].astype(float).ravel() for x in self._inputs)])


def _bounds(x: Input, rows: Sequence[Row]) -> tuple[Array, Array, Array]:
    """The lowest and highest value of each element, and whether it is a whole number."""
    low, high = x.hint.low.copy(), x.hint.high.copy()
    if x.spec.low is not None:
        low[:], high[:] = x.spec.low, x.spec.high
    if x.is_float:
        largest = 6e4 if x.dtype.itemsize < 4 else 1e12
        low, high = np.maximum(low, -largest), np.minimum(high, largest)
    else:
        seen = np.concatenate([row[x.name].ravel() for row in rows]).astype(float)
        low = np.maximum(low, seen.min(initial=np.inf))
        high = np.minimum(high, seen.max(initial=-np.inf))
    for column in x.spec.columns:
        high.reshape(x.shape)[..., column] = -np.inf
    return low, high, x.hint.is_integer | (not x.is_float)
