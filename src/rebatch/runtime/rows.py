"""Take rows out of one tensor and put them together, along an axis that it already has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rebatch.runtime.arrays import Array


def take_rows(whole: Array, axis: int, rows: slice) -> Array:
    """A view of some rows, which keeps the axis."""
    return whole[(*[slice(None)] * axis, rows)]


def join_padded(parts: Sequence[Array], axis: int, fill: int = 0) -> Array:
    """Join batches, with `fill` after the end of each that is shorter than another."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole = np.full(shape, "" if parts[0].dtype == object else fill, parts[0].dtype)
    start = 0
    for part in parts:
        place = [slice(size) for size in part.shape]
        place[axis] = slice(start, start + part.shape[axis])
        whole[tuple(place)] = part
        start += part.shape[axis]
    return whole


def without_padding(row: Array, lengths: Mapping[int, int]) -> Array:
    """A view of a padded row that has these lengths, by axis."""
    return row[tuple(slice(lengths.get(k)) for k in range(row.ndim))]
