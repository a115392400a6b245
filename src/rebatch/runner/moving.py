"""Copy chosen rows between tensors, on the device that holds them.

A tensor that is no NumPy array does this with its own methods `new` and `copy_rows`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rebatch.runner.backend import Tensor
from rebatch.runner.model import BatchedTensor
from rebatch.runtime.arrays import Array


class Part(NamedTuple):
    """These `rows` of `source` go to these `places`."""

    source: Tensor
    rows: Array
    places: Array


def copy_rows(target: Tensor, axis: int, part: Part) -> None:
    if isinstance(target, np.ndarray):
        target[(slice(None),) * axis + (part.places,)] = part.source.take(part.rows, axis)
    else:
        target.copy_rows(axis, *part)


def gathered(parts: Sequence[Part], axis: int) -> Tensor:
    """A new tensor, or a list with an item for each row. The parts fill all of its places."""
    first, count = parts[0].source, sum(len(part.places) for part in parts)
    if isinstance(first, list):
        items = {k: p.source[row] for p in parts for row, k in zip(p.rows, p.places, strict=True)}
        return [items[k] for k in range(count)]
    shape = (*first.shape[:axis], count, *first.shape[axis + 1 :])
    whole = np.empty(shape, first.dtype) if isinstance(first, np.ndarray) else first.new(shape)
    for part in parts:
        copy_rows(whole, axis, part)
    return whole


def picked(
    tensors: Mapping[str, Tensor], declared: Mapping[str, BatchedTensor], rows: Array
) -> dict[str, Tensor]:
    """A copy of these rows of each tensor. One that all rows share stays as it is."""
    places = np.arange(len(rows))
    return {
        name: tensor
        if (axis := declared[name].batch_axis) is None
        else gathered([Part(tensor, rows, places)], axis)
        for name, tensor in tensors.items()
    }


def row_shape(tensor: Tensor, axis: int) -> tuple[int, ...]:
    return (*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :])
