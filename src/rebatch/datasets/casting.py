"""Convert Arrow's numbers and text to an input's type, and find the values that do not fit it."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rebatch.runtime.arrays import Array
from rebatch.runtime.casting import cast_checked, is_integer

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,9})?|inf|infinity|nan)$"
_WHOLE = r"^-?\d{1,38}$"  # as many digits as a decimal holds


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def can_cast(kind: pa.DataType, dtype: np.dtype[Any]) -> bool:
    """A number is no string, since it does not tell whether it was written as 7 or as 007."""
    if is_text(kind) or pa.types.is_null(kind):
        return True
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return not dtype.hasobject and any(test(kind) for test in tests)


def cast(values: pa.Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return the values in `dtype`, and a mask of those that do not fit. A null gets any value."""
    kind = values.type
    if dtype.hasobject:
        return _numpy(values.cast(pa.large_string()).fill_null("")), np.zeros(len(values), bool)
    if is_text(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return _parsed(values.cast(pa.large_string()).fill_null("0"), dtype)
    if values.null_count and not pa.types.is_floating(kind):
        values = values.fill_null(pa.scalar(0).cast(kind))  # NumPy would get floats or objects
    return cast_checked(_numpy(values), dtype)


def _parsed(text: pa.Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    spellings = {r"^\s*\+([\d.])": r"\1", r"^\s+|\s+$": "", "(?i)^true$": "1", "(?i)^false$": "0"}
    if is_integer(dtype):
        spellings[r"^(-?\d+)\.0*$"] = r"\1"
    for pattern, replacement in spellings.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    is_number = _matches(text, _NUMBER)
    floats = _numpy(pc.if_else(is_number, text, "0").cast(pa.float64()))
    values, unfit = cast_checked(floats, dtype)
    unfit |= ~is_number | (np.isinf(floats) & _matches(text, r"\d"))
    if is_integer(dtype):
        unfit |= abs(floats) >= 2**53  # from here on, a float may have lost a digit
    # Whole numbers are read again as integers, which keeps every digit of an id.
    places = np.flatnonzero(_matches(text, _WHOLE))
    exact = pa.decimal128(38)
    whole = text.take(places).cast(exact)
    for kind, low, high in ((pa.int64(), -(2**63), 2**63), (pa.uint64(), 2**63, 2**64)):
        inside = _numpy(pc.greater_equal(whole, pa.scalar(low, exact)))
        inside = inside & _numpy(pc.less(whole, pa.scalar(high, exact)))
        integers = _numpy(whole.filter(inside).cast(kind))
        values = np.require(values, requirements="W")
        values[places[inside]], unfit[places[inside]] = cast_checked(integers, dtype)
    return values, unfit


def _matches(text: pa.Array, pattern: str) -> Array:
    return _numpy(pc.match_substring_regex(text, pattern))


def _numpy(values: pa.Array) -> Array:
    return values.to_numpy(zero_copy_only=False)
