"""Round weights to 8-bit levels."""

from __future__ import annotations

import numpy as np

from rebatch.runtime.arrays import Array

_TINY = np.finfo(np.float32).tiny
# x86 without VNNI adds the products of two neighbouring inputs in 16 bits, and saturates. Inputs
# are at most 255, and 255 * 128 fits, so no sum does if two neighbouring weights stay within this.
PAIR_LIMIT = 128
_MOST_COMPENSATED = 512  # inputs of a layer; more take long, and need more recorded rows to gain
_DAMPING = 1.0  # how far a few hundred recorded inputs are distrusted


def by_column(matrix: Array, spread: Array | None = None) -> tuple[Array, Array]:
    """Return int8 levels that saturate on no processor, and a scale for each column.

    `spread` holds recorded inputs as differences from their mean. Inputs that move together can
    make up for each other's rounding.
    """
    even = len(matrix) // 2 * 2
    pairs = _largest(matrix[0:even:2] + matrix[1:even:2], 0)
    # Two roundings add at most 1 to a pair.
    scales = np.maximum(np.maximum(_largest(matrix, 0) / 127, pairs / (PAIR_LIMIT - 1)), _TINY)
    levels = matrix / scales
    if spread is not None and len(matrix) <= _MOST_COMPENSATED and spread.any():
        return _compensated(np.ascontiguousarray(levels), spread), scales
    return np.ascontiguousarray(np.rint(levels, out=levels).astype(np.int8)), scales


def _compensated(levels: Array, spread: Array) -> Array:
    """Round row after row, and pass each one's error on to the rows that are left, as GPTQ does."""
    covariance = spread.T.astype(np.float64) @ spread
    variances = np.diag(covariance)
    covariance += np.diag(_DAMPING * (variances + 0.1 * variances.mean()))
    factor = np.linalg.cholesky(np.linalg.inv(covariance))
    fractions = (factor / np.diag(factor)).astype(np.float32)
    rounded, errors = np.empty(levels.shape, np.int8), np.empty_like(levels)
    for k, row in enumerate(levels):
        wanted = row - fractions[k, :k] @ errors[:k]
        partner = rounded[k - 1].astype(np.float32) if k % 2 else 0
        low, high = np.maximum(-PAIR_LIMIT - partner, -127), np.minimum(PAIR_LIMIT - partner, 127)
        rounded[k] = np.clip(np.rint(wanted), low, high)
        errors[k] = wanted - rounded[k]
    return rounded


def by_block(matrix: Array, size: int) -> tuple[Array, Array]:
    """Return levels around 128 as [outputs, blocks, size], and a scale for each block."""
    blocks = np.pad(matrix.T, [(0, 0), (0, -len(matrix) % size)]).reshape(matrix.shape[1], -1, size)
    scales = np.maximum(_largest(blocks, 2) / 127, _TINY)
    return (np.rint(blocks / scales[..., None]) + 128).astype(np.uint8), scales


def _largest(array: Array, axis: int) -> Array:
    return np.maximum(array.max(axis, initial=0), -array.min(axis, initial=0))
