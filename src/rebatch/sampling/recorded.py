"""Read the rows that a user recorded, from an .npz file with an array for each input."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rebatch import limits
from rebatch.errors import UsageError, require_known
from rebatch.graph.shapes import Shape
from rebatch.runtime.arrays import Array
from rebatch.settings import Axis


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= limits.MAX_INPUT_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"Cannot read rows from {path}: {error}. Save them with numpy.savez."
        ) from error
    raise UsageError(
        f"{path} holds more than {limits.MAX_INPUT_BYTES:,} bytes, the limit. Keep fewer rows."
    )


def read_rows(
    path: Path, shapes: Mapping[str, Shape | None], axes: Mapping[str, Axis]
) -> dict[str, Array]:
    """Return each recorded input as an array of the shape [rows, *row shape]."""
    arrays = read_arrays(path)
    require_known(arrays, shapes, str(path), "inputs")
    rows = {
        name: _as_rows(path, name, array, shapes[name], axes[name])
        for name, array in arrays.items()
    }
    counts = {name: len(array) for name, array in rows.items() if axes[name] != "shared"}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise UsageError(
            f"{path} needs the same number of rows, at least one, for every input. It has {counts}."
        )
    return rows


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
