"""Round weights to 8-bit levels."""

from __future__ import annotations

import numpy as np

from rebatch.runtime.arrays import Array

_TINY = np.finfo(np.float32).tiny
# x86 without VNNI adds the products of two neighbouring inputs in 16 bits, and saturates. Inputs
# are at most 255, and 255 * 128 fits, so no sum does if two neighbouring weights stay within this.
PAIR_LIMIT = 128


def by_column(matrix: Array) -> tuple[Array, Array]:
    """Return int8 levels that saturate on no processor, and a scale for each column."""
    even = len(matrix) // 2 * 2
    pairs = _largest(matrix[0:even:2] + matrix[1:even:2], 0)
    # Two roundings add at most 1 to a pair.
    scales = np.maximum(np.maximum(_largest(matrix, 0) / 127, pairs / (PAIR_LIMIT - 1)), _TINY)
    levels = matrix / scales
    return np.ascontiguousarray(np.rint(levels, out=levels).astype(np.int8)), scales


def by_block(matrix: Array, size: int) -> tuple[Array, Array]:
    """Return levels around 128 as [outputs, blocks, size], and a scale for each block."""
    blocks = np.pad(matrix.T, [(0, 0), (0, -len(matrix) % size)]).reshape(matrix.shape[1], -1, size)
    scales = np.maximum(_largest(blocks, 2) / 127, _TINY)
    return (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8), scales


def _largest(array: Array, axis: int) -> Array:
    return np.maximum(array.max(axis, initial=0), -array.min(axis, initial=0))
