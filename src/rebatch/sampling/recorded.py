"""Read the rows that a user recorded, from an .npz file with an array for each input.

Rows that differ in shape have an array each, under the names `ids/0`, `ids/1` and so on.
"""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from rebatch import limits
from rebatch.errors import UsageError, require_known
from rebatch.graph.shapes import Shape, compatible, without_names
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.casting import cast_checked
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import Session
from rebatch.sampling.sizes import fitted
from rebatch.settings import Axis
from rebatch.signature.interface import Interface

_LISTED_ROWS = 8
_ONE_ROW = re.compile(r"(.+)[/_.]([0-9]{1,9})", re.S)


@dataclass(frozen=True)
class Alike:
    """The recorded rows that have the same shapes, and so can share a batch."""

    arrays: dict[str, Array]  # each of the shape [rows, *row shape]
    numbers: Sequence[int]  # the rows' places in the file

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape[1:] for name, array in self.arrays.items()}

    def row(self, k: int) -> Row:
        return {name: array[k % len(array), ...] for name, array in self.arrays.items()}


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
    # The archive, its decompressors and the parser of an array's header raise unrelated errors.
    except Exception as error:
        raise UsageError(
            f"Cannot read rows from {path}: {error}. Save them with numpy.savez."
        ) from error
    raise UsageError(
        f"{path} holds more than {limits.MAX_INPUT_BYTES:,} bytes, the limit. Keep fewer rows."
    )


def read_rows(
    path: Path, interface: Interface, shapes: Mapping[str, Shape | None], axes: Mapping[str, Axis]
) -> list[Alike]:
    """Return the rows in their inputs' types, grouped by shape with the commonest first."""
    whole, single = _by_input(path, read_arrays(path), shapes)
    rows: dict[str, Array | list[Array]] = {}
    for name in [*whole, *single]:
        dtype = (interface.inputs[name].dtype or ir.DataType.FLOAT).numpy()
        label, shape, axis = f"{path}: {name!r}", shapes[name], axes[name]
        if name in whole:
            rows[name] = _as_type(label, _as_rows(path, name, whole[name], shape, axis), dtype)
        else:
            ones = (_as_row(path, name, k, a, shape, axis) for k, a in enumerate(single[name]))
            rows[name] = [_as_type(label, one, dtype, k)[0, ...] for k, one in enumerate(ones)]
    counts = {name: len(array) for name, array in rows.items() if axes[name] != "shared"}
    counts |= {name: 0 for name, array in rows.items() if not len(array)}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise UsageError(
            f"{path} needs the same number of rows, at least one, for every input. It has {counts}."
        )
    count = max(map(len, rows.values()))
    if not single:
        return [Alike({name: np.asarray(array) for name, array in rows.items()}, range(count))]
    places: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for k in range(count):
        key = tuple(rows[name][k % len(rows[name])].shape for name in single)
        places.setdefault(key, []).append(k)
    # The first group stands for all, so it should not be one with an empty cache.
    order = sorted(places, key=lambda key: (any(0 in shape for shape in key), -len(places[key])))
    return [
        Alike({name: _picked(column, places[key]) for name, column in rows.items()}, places[key])
        for key in order
    ]


def _picked(column: Array | list[Array], numbers: Sequence[int]) -> Array:
    if isinstance(column, list):
        return np.stack([column[k % len(column)] for k in numbers])
    return column[np.array(numbers) % len(column)]


def _by_input(
    path: Path, arrays: Mapping[str, Array], inputs: Mapping[str, object]
) -> tuple[dict[str, Array], dict[str, list[Array]]]:
    """The inputs that have one array for all rows, and those that have one for each."""
    whole: dict[str, Array] = {}
    numbered: dict[str, list[tuple[int, Array]]] = {}
    for key, array in arrays.items():
        if key not in inputs and (match := _ONE_ROW.fullmatch(key)) and match[1] in inputs:
            numbered.setdefault(match[1], []).append((int(match[2]), array))
        else:
            whole[key] = array
    require_known(whole, inputs, str(path), "inputs")
    for name, rows in numbered.items():
        rows.sort(key=lambda row: row[0])
        if name in whole or [number for number, _ in rows] != list(range(len(rows))):
            raise UsageError(
                f"{path}: give {name!r} either as one array, or as one for each row, numbered "
                f"from '{name}/0' on without a gap or a repeat."
            )
    return whole, {name: [array for _, array in rows] for name, rows in numbered.items()}


def stand_ins(groups: Sequence[Alike], like: Alike) -> Iterator[Row]:
    """The rows of the other groups, cut or repeated to the shapes of `like`."""
    for group in (group for group in groups if group is not like):
        for row in map(group.row, range(len(group.numbers))):
            if all(a.size and a.ndim == len(like.shapes[name]) for name, a in row.items()):
                yield {name: fitted(array, like.shapes[name]) for name, array in row.items()}


def describe_rejected(
    groups: Sequence[Alike], original: Session, others: Callable[[Alike], Row]
) -> str:
    """Say which recorded rows the original fails on, and why.

    `others` supplies the inputs that were not recorded.
    """
    count = sum(len(group.numbers) for group in groups)
    errors = {}
    for group in groups:
        rest = others(group)
        for k, number in enumerate(group.numbers):
            try:
                original.run(rest | group.row(k))
            except RunError as error:
                errors[number] = str(error)
    if not errors:
        return ""
    first, listed = min(errors), ", ".join(map(str, sorted(errors)[:_LISTED_ROWS]))
    listed += ", ..." if len(errors) > _LISTED_ROWS else ""
    return (
        f"The original rejects {len(errors)} of the {count} recorded rows, which were not "
        f"checked: {listed} (counted from 0). Row {first} fails with: {errors[first]}"
    )


def _as_type(label: str, rows: Array, dtype: np.dtype[Any], first: int = 0) -> Array:
    """Convert rows to their input's type. A value that this would change is an error."""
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
    converted, changed = cast_checked(rows, dtype)
    if changed.any():
        place = tuple(np.argwhere(changed)[0])
        raise UsageError(
            f"{label} holds {rows[place]!s} in row {first + place[0]}, which is not a value of "
            f"the input's type, {dtype}. Correct the recording."
        )
    return converted


def _as_rows(path: Path, name: str, array: Array, shape: Shape | None, axis: Axis) -> Array:
    """Accept rows that are stacked on a new first axis, or joined along the batch axis."""
    if shape is not None and axis != "shared":
        array = _without_ticks(f"{path}: {name!r}", array, shape, axis)
    if shape is not None and array.ndim == len(shape):
        if isinstance(axis, int):
            array = np.expand_dims(np.moveaxis(array, axis, 0), axis + 1)
        elif axis == "shared":
            array = array[None]
    if not array.ndim or (shape is not None and not _fits(array.shape[1:], shape)):
        raise UsageError(
            f"{path}: {name!r} does not hold rows of the shape {shape}. Stack the rows along a new "
            "first axis, join them along the batch axis, or give a log of the shape [ticks, rows, "
            f"...]. Save rows of different shapes as '{name}/0', '{name}/1' and so on."
        )
    return array


def _without_ticks(label: str, log: Array, shape: Shape, axis: Axis) -> Array:
    """The rows of a log, tick by tick, on one first axis. Any other array is returned as it is.

    A tick holds a batch as the batched model takes it, or rows on its first axis.
    """
    readings = [log] if log.ndim == len(shape) + 2 else []
    if isinstance(axis, int) and log.ndim == len(shape) + 1:
        if log.shape[axis + 1] == 1 and _fits(log.shape[1:], shape):
            return log
        rows_first = dict.fromkeys((axis + 1, 1))
        readings = [np.expand_dims(np.moveaxis(log, k, 1), axis + 2) for k in rows_first]
    fitting = [rows for rows in readings if _fits(rows.shape[2:], shape)]
    if len(fitting) > 1 and not np.array_equal(fitting[0], fitting[1]):
        raise UsageError(
            f"{label} has the shape {list(log.shape)}, in which the rows could be on axis 1 or "
            f"{int(axis) + 1}. Stack single rows along a new first axis."
        )
    if not fitting:
        return log
    ticks, count, *row = fitting[0].shape
    return fitting[0].reshape(ticks * count, *row)


def _as_row(
    path: Path, name: str, number: int, array: Array, shape: Shape | None, axis: Axis
) -> Array:
    """One row, with or without its batch axis, as a stack of one."""
    if shape is not None and isinstance(axis, int) and array.ndim == len(shape) - 1:
        array = np.expand_dims(array, axis)
    if shape is not None and not _fits(array.shape, shape):
        raise UsageError(
            f"{path}: row {number} of {name!r} has the shape {list(array.shape)}, and the model "
            f"takes {shape}."
        )
    return array[None]


def _fits(sizes: tuple[int, ...], shape: Shape) -> bool:
    return compatible(sizes, without_names(shape))
