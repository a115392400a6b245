"""Read the rows that a user recorded, from an .npz file with an array for each input."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rebatch import limits
from rebatch.errors import UsageError, require_known
from rebatch.graph.shapes import Shape
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import RunError, Session
from rebatch.settings import Axis
from rebatch.signature.interface import Interface

_LISTED_ROWS = 8


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= limits.MAX_INPUT_BYTES:
            with np.load(path, allow_pickle=False) as members:
                arrays = dict(members)
            # NumPy returns the bytes of a member that is not in its format.
            if odd := [name for name, array in arrays.items() if isinstance(array, bytes)]:
                raise ValueError(f"{odd[0]!r} is not an array")
            return arrays
    # The archive, its decompressors and the parser of an array's header share no exception.
    except Exception as error:
        raise UsageError(
            f"Cannot read rows from {path}: {error}. Save them with numpy.savez."
        ) from error
    raise UsageError(
        f"{path} holds more than {limits.MAX_INPUT_BYTES:,} bytes, the limit. Keep fewer rows."
    )


def read_rows(
    path: Path, interface: Interface, shapes: Mapping[str, Shape | None], axes: Mapping[str, Axis]
) -> dict[str, Array]:
    """Return each recorded input in its input's type, and of the shape [rows, *row shape]."""
    arrays = read_arrays(path)
    require_known(arrays, shapes, str(path), "inputs")
    rows = {}
    for name, array in arrays.items():
        dtype = (interface.inputs[name].dtype or ir.DataType.FLOAT).numpy()
        stacked = _as_rows(path, name, array, shapes[name], axes[name])
        rows[name] = _as_type(f"{path}: {name!r}", stacked, dtype)
    counts = {name: len(array) for name, array in rows.items() if axes[name] != "shared"}
    counts |= {name: 0 for name, array in rows.items() if not len(array)}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise UsageError(
            f"{path} needs the same number of rows, at least one, for every input. It has {counts}."
        )
    return rows


def describe_rejected(rows: Mapping[str, Array], original: Session, accepted: Row) -> str:
    """Say which recorded rows the original fails on, and why.

    The row `accepted` supplies the inputs that were not recorded.
    """
    count = max(map(len, rows.values()))
    errors = {}
    for k in range(count):
        try:
            original.run(accepted | {name: a[k % len(a), ...] for name, a in rows.items()})
        except RunError as error:
            errors[k] = str(error)
    if not errors:
        return ""
    first, *_ = numbers = list(errors)
    listed = ", ".join(map(str, numbers[:_LISTED_ROWS])) + ", ..." * (len(numbers) > _LISTED_ROWS)
    return (
        f"The original rejects {len(errors)} of the {count} recorded rows, which were not "
        f"checked: {listed} (counted from 0). Row {first} fails with: {errors[first]}"
    )


def _as_type(label: str, rows: Array, dtype: np.dtype[Any]) -> Array:
    """Convert rows to their input's type. A float may be rounded, and no other value may change."""
    if dtype.kind == "O":
        if rows.dtype.kind not in "US":
            raise UsageError(f"{label} holds {rows.dtype} values, but the input takes strings.")
        try:
            return (np.char.decode(rows, "utf-8") if rows.dtype.kind == "S" else rows).astype(dtype)
        except UnicodeDecodeError as error:
            raise UsageError(f"{label} holds bytes that are not UTF-8: {error}.") from error
    if rows.dtype.kind not in "biuf":
        raise UsageError(
            f"{label} holds {rows.dtype} values, but the input takes {dtype}. Save plain numbers, "
            "and bfloat16 or float8 as float32."
        )
    with np.errstate(all="ignore"):
        converted = rows.astype(dtype)
        if dtype.kind == "b":
            changed = (rows != 0) & (rows != 1)
        elif "int" in dtype.name:
            # The upper bound is a power of two, which a float holds exactly.
            bounds = ml_dtypes.iinfo(dtype)
            wide = rows.astype(np.float64) if rows.dtype.kind in "bf" else rows
            changed = (wide < bounds.min) | (wide >= bounds.max + 1) | (converted != rows)
        else:
            changed = np.isfinite(rows) & ~np.isfinite(converted)
    if changed.any():
        place = tuple(np.argwhere(changed)[0])
        raise UsageError(
            f"{label} holds {rows[place]!s} in row {place[0]}, which is not a value of the "
            f"input's type, {dtype}. Correct the recording."
        )
    return converted


def _as_rows(path: Path, name: str, array: Array, shape: Shape | None, axis: Axis) -> Array:
    """Accept rows that are stacked on a new first axis, or joined along the batch axis."""
    if shape is not None and array.ndim == len(shape):
        if isinstance(axis, int):
            array = np.expand_dims(np.moveaxis(array, axis, 0), axis + 1)
        elif axis == "shared":
            array = array[None]
    fits = shape is None or (
        array.ndim == len(shape) + 1
        and all(a == b for a, b in zip(array.shape[1:], shape, strict=True) if isinstance(b, int))
    )
    if not fits or not array.ndim:
        raise UsageError(
            f"{path}: {name!r} does not hold rows of the shape {shape}. Stack the rows along a new "
            "first axis, or join them along the batch axis."
        )
    return array
