"""Decide which shape of an input a cell stands for."""

from __future__ import annotations

import itertools
import math

from rebatch.graph.shapes import Dims, compatible
from rebatch.runner.model import BatchedTensor


def readings(cell: Dims, tensor: BatchedTensor, stored: Dims = ()) -> set[tuple[int, ...]]:
    """The shapes of one row of the input that a cell can have with its values in the same order.

    A size of None in `cell` fits any. `stored` is the shape that the column's type fixes.
    """
    dims, axis = tensor.row_dims, tensor.axis
    if dims is None:
        shape = tuple(size or 0 for size in cell)
        # The type decides, or a list that happens to have one entry would get another rank.
        if not isinstance(axis, int) or (len(stored) > 1 and stored[axis : axis + 1] == (1,)):
            return {shape}
        return {(*shape[:axis], 1, *shape[axis:])} if axis <= len(shape) else set()
    axes = range(len(dims))
    for kept in (list(axes), [k for k in axes if k != axis]):
        if found := _placed(cell, dims, kept):
            return found
    if len(cell) <= 1:
        return _folded(cell[0] if cell else 1, dims)
    # Axes of size 1 may be missing or extra. Any other difference could be a transposed matrix.
    kept = [k for k in axes if dims[k] != 1]
    ones = [k for k, size in enumerate(cell) if size in (1, None)]
    extras = itertools.combinations(ones, max(len(cell) - len(kept), 0))
    squeezed = {tuple(size for k, size in enumerate(cell) if k not in extra) for extra in extras}
    return {shape for sizes in squeezed for shape in _placed(sizes, dims, kept)}


def _placed(sizes: Dims, dims: Dims, axes: list[int]) -> set[tuple[int, ...]]:
    """`dims` with `sizes` on the given axes, if they fit there."""
    if not compatible(sizes, tuple(dims[k] for k in axes)):
        return set()
    given = dict(zip(axes, sizes, strict=True))
    return {tuple(size or given.get(k) or 0 for k, size in enumerate(dims))}


def _folded(length: int | None, dims: Dims) -> set[tuple[int, ...]]:
    """`dims` for a flat list, whose length can tell one open size."""
    if dims.count(None) > 1:
        return set()
    known = math.prod(size for size in dims if size is not None)
    shape = tuple((length or 0) // (known or 1) if size is None else size for size in dims)
    return {shape} if length in (None, math.prod(shape)) else set()
