"""Convert a user's numbers to an input's type, and find those that this would change."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from rebatch.runtime.arrays import Array


def is_integer(dtype: np.dtype[Any]) -> bool:
    """This goes by the name, since int4 and its like have no `kind` of their own."""
    return "int" in dtype.name


def cast_checked(values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return the values in `dtype`, and a mask of those that lose their meaning in it.

    A float may be rounded to a smaller float, and no other value may change.
    """
    if values.dtype == dtype:
        return values, np.zeros(values.shape, bool)
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        if dtype.kind == "b":
            return converted, (values != 0) & (values != 1)
        if is_integer(dtype):
            return converted, _differs(values, converted)
        if is_integer(values.dtype):
            return converted, _differs(converted.astype(np.float64), values)
        return converted, np.isfinite(values) & ~np.isfinite(converted)


def _differs(values: Array, integers: Array) -> Array:
    # The upper bound is a power of two, which a float holds exactly.
    bounds = ml_dtypes.iinfo(integers.dtype)
    wide = values.astype(np.float64, copy=False) if values.dtype.kind in "bf" else values
    outside = (wide < bounds.min) | (wide >= bounds.max + 1)
    if wide.dtype.kind != "f":
        return outside
    # NumPy would compare a float with an integer as two floats, which hides a lost digit.
    return outside | (wide != np.trunc(wide)) | (wide.astype(integers.dtype) != integers)
