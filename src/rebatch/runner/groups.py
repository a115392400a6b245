"""Keep the states of rows that are stepped apart, and whose caches may so differ in length."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from rebatch.runner.backend import Tensor
from rebatch.runner.model import BatchedTensor
from rebatch.runner.moving import Part, copy_rows, gathered, picked, row_shape
from rebatch.runtime.arrays import Array

Values = dict[str, Tensor]
Shapes = tuple[tuple[int, ...], ...]


@dataclass
class _Group:
    values: Values
    shapes: Shapes  # each state's shape for one row
    rows: Array  # whose states these are, or were before they left for another group
    members: int  # the number of those rows that have not left


class StateGroups:
    """Each row's states lie at one place of one group. No state may be shared by the rows.

    Rows that leave a group leave a gap, so that the work is in proportion to the rows that move.
    """

    def __init__(self, declared: Mapping[str, BatchedTensor], batch: int, values: Values) -> None:
        self._declared, self._all = declared, np.arange(batch)
        self._axes = {name: state.batch_axis or 0 for name, state in declared.items()}
        self._group_of, self._place = np.zeros(batch, np.intp), np.zeros(batch, np.intp)
        self._groups: dict[int, _Group] = {}
        self._keys = itertools.count()
        self._add(self._all, values)

    def whole(self) -> Values | None:
        """The states of all rows in their order, unless they differ in shape."""
        if len({group.shapes for group in self._groups.values()}) > 1:
            return None
        return next(self.alike(self._all))[1]

    def alike(self, rows: Array) -> Iterator[tuple[Array, Values]]:
        """For each shape of states: where its rows stand in `rows`, and their states."""
        keys = self._group_of[rows]
        by_shape: dict[Shapes, list[int]] = {}
        for key in np.unique(keys).tolist():
            by_shape.setdefault(self._groups[key].shapes, []).append(key)
        for own in by_shape.values():
            positions = np.flatnonzero(np.isin(keys, own)) if len(by_shape) > 1 else self._all
            positions = positions[: len(rows)]
            yield positions, self._of(rows[positions], own)

    def store(self, rows: Array, values: Values) -> None:
        """Give these rows new states, which must be tensors that nothing else holds."""
        keys, counts = np.unique(self._group_of[rows], return_counts=True)
        first = self._groups[keys[0]]
        if len(keys) == 1 and len(rows) < len(first.rows) and first.shapes == self._shapes(values):
            # A part of one group has kept its shapes, so it is written in place.
            for name, axis in self._axes.items():
                part = Part(values[name], self._all[: len(rows)], self._place[rows])
                copy_rows(first.values[name], axis, part)
            return
        self._add(rows, values)
        for key, count in zip(keys.tolist(), counts.tolist(), strict=True):
            group = self._groups[key]
            group.members -= count
            if 2 * group.members <= len(group.rows):  # the gaps take most of its memory
                if len(left := group.rows[self._group_of[group.rows] == key]):
                    self._add(left, picked(group.values, self._declared, self._place[left]))
                del self._groups[key]

    def _of(self, rows: Array, keys: list[int]) -> Values:
        first = self._groups[keys[0]]
        if len(keys) == 1 and np.array_equal(first.rows, rows):
            return first.values
        own = self._group_of[rows]
        places = [(self._groups[key], np.flatnonzero(own == key)) for key in keys]
        return {
            name: gathered([Part(g.values[name], self._place[rows[k]], k) for g, k in places], axis)
            for name, axis in self._axes.items()
        }

    def _add(self, rows: Array, values: Values) -> None:
        key = next(self._keys)
        self._groups[key] = _Group(values, self._shapes(values), rows.copy(), len(rows))
        self._group_of[rows], self._place[rows] = key, self._all[: len(rows)]

    def _shapes(self, values: Values) -> Shapes:
        return tuple(row_shape(values[name], axis) for name, axis in self._axes.items())
