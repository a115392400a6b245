"""The NumPy arrays that sessions take and return."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
# A tensor for each input or output, by name. It holds one row, or a batch where the name says so.
Row = dict[str, Array]


def row_bytes(row: Row) -> int:
    return sum(array.nbytes for array in row.values())


def storable(array: Array) -> Array:
    """Convert what an .npz cannot hold without pickling: objects, bfloat16 and float8."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
