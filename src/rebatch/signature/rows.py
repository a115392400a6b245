"""Join rows into a batch, and split a batch into its rows."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import numpy as np

from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.shares import RowAxes
from rebatch.settings import Axis
from rebatch.signature.axes import lengths_name


def join(rows: Sequence[Row], axes: Mapping[str, Axis]) -> Row:
    """A tensor that is shared, or that `axes` does not name, is taken from the first row."""

    def one(name: str) -> Array:
        values, axis = [row[name] for row in rows], axes.get(name, "shared")
        if axis == "shared":
            return values[0]
        return np.stack(values) if axis == "new" else np.concatenate(values, axis)

    return {name: one(name) for name in rows[0]}


def split(whole: Array, axis: Axis, count: int) -> list[Array]:
    if axis == "shared":
        return [whole] * count
    if axis == "new":
        return [whole[k, ...] for k in range(count)]
    # This gives the views that `np.split` does, which takes ten times as long for each.
    axis = range(whole.ndim)[axis]
    shape = (*whole.shape[:axis], count, whole.shape[axis] // count, *whole.shape[axis + 1 :])
    return list(np.moveaxis(whole.reshape(shape), axis, 0))


def move_batch(whole: Array, source: Axis, target: Axis, count: int) -> Array:
    """A copy of a batch of `count` rows, with the batch on another axis."""
    if source == "shared":
        rows = np.broadcast_to(whole, (count, *whole.shape))
    else:  # [batch, *row]
        rows = whole if source == "new" else np.swapaxes(whole[None], 0, source + 1)
    if isinstance(target, int):
        rows = np.swapaxes(rows, 0, target + 1)[0]
    return np.array(rows, order="C")


def row_axes(
    inputs: Mapping[str, Axis], outputs: Mapping[str, Axis], lists: Container[str]
) -> RowAxes:
    """What is needed to divide a batch into shares. `lists` has the outputs that are no tensors."""

    def numbered(axes: Mapping[str, Axis]) -> dict[str, int]:
        return {n: 0 if axis == "new" else axis for n, axis in axes.items() if axis != "shared"}

    uneven = {name for name in outputs if name in lists or lengths_name(name) in outputs}
    return RowAxes(numbered(inputs), numbered(outputs), uneven)


def find_axis(row: tuple[int, ...], whole: tuple[int, ...], count: int) -> Axis | None:
    """Where a batch of `count` rows, more than one, lies in a result of this shape."""
    if whole == row:
        return "shared"
    axes: list[Axis] = ["new", *range(len(row))]
    return next((axis for axis in axes if batch_shape(row, axis, count) == whole), None)


def batch_shape(row: tuple[int, ...], axis: Axis, count: int) -> tuple[int, ...]:
    if isinstance(axis, int):
        return (*row[:axis], row[axis] * count, *row[axis + 1 :])
    return (count, *row) if axis == "new" else row
