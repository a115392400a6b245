"""The NumPy arrays that sessions take and return."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
# A tensor for each input or output, by name. It holds one row, or a batch where the name says so.
Row = dict[str, Array]


def row_bytes(row: Row) -> int:
    return sum(array.nbytes for array in row.values())


def digest(array: Array) -> bytes:
    """Hash an array's values. The bytes of an array of strings are only their addresses."""
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return hashlib.sha256(content).digest()


def storable(array: Array) -> Array:
    """Convert what an .npz cannot hold without pickling: objects, bfloat16 and float8."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
