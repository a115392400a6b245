"""Read `.npy` and `.npz` files piece by piece. A memory map would grow with each page it reads."""

from __future__ import annotations

import contextlib
import math
import re
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from numpy.lib import format as npy

from rebatch.datasets.pieces import Contents, rows_in_a_batch


@dataclass
class _Stored:
    """An array in an open file."""

    stream: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    @classmethod
    def at(cls, stream: IO[bytes], name: str, size: int) -> _Stored:
        """Read the header at the stream's position. `size` counts header and values."""
        start = stream.tell()
        short = npy.read_magic(stream) == (1, 0)
        header = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(stream)
        array = cls(stream, stream.tell(), *header)
        if array.dtype.hasobject:
            raise ValueError(
                f"{name!r} holds pickled Python objects, which are not safe to load. Save plain "
                "numbers or strings, and rows of different lengths as Parquet"
            )
        if array.offset - start + math.prod(array.shape) * array.dtype.itemsize > size:
            raise ValueError(f"{name!r} is cut short of its shape, {list(array.shape)}")
        return array

    def rows(self, start: int, stop: int) -> npt.NDArray[Any]:
        count, *row = self.shape or (1,)
        width = math.prod(row)
        if count == 1 and (start, stop) != (0, 1):
            return self.rows(0, 1).repeat(stop - start, axis=0)
        # In Fortran order, each element of a row has a run of its own through all rows.
        runs, step = (width, 1) if self.fortran else (1, width)
        values = np.empty((runs, (stop - start) * step), self.dtype)
        for k, run in enumerate(values):
            self.stream.seek(self.offset + (k * count + start) * step * self.dtype.itemsize)
            if self.stream.readinto(run.view(np.uint8)) != run.nbytes:  # type: ignore[attr-defined]
                raise ValueError("it is cut short")
        shape = (stop - start, *row)
        return values.reshape(shape[::-1]).T if self.fortran else values.reshape(shape)


@contextlib.contextmanager
def _open(file: Path) -> Iterator[dict[str, _Stored]]:
    with file.open("rb") as raw, contextlib.ExitStack() as stack:
        if file.suffix.lower() == ".npy":
            yield {file.stem: _Stored.at(raw, file.stem, file.stat().st_size)}
            return
        archive, arrays = stack.enter_context(zipfile.ZipFile(file)), {}
        for member in archive.infolist():
            stream: IO[bytes] = raw
            if member.compress_type == zipfile.ZIP_STORED:
                # zipfile seeks by reading all that lies between. A member's header has 30 bytes,
                # and ends with the lengths of the two fields that follow it.
                raw.seek(member.header_offset + 26)
                raw.seek(sum(struct.unpack("<HH", raw.read(4))), 1)
            else:
                stream = stack.enter_context(archive.open(member))
            name = member.filename.removesuffix(".npy")
            arrays[name] = _Stored.at(stream, name, member.file_size)
        yield arrays


def _column(values: npt.NDArray[Any]) -> pa.Array:
    """[N, A, B] -> N lists of A lists of B values, which are views of the array."""
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1)
    if flat.dtype.kind in "iuf":
        # `pa.array` imports pandas, which takes longer than the rest of a job's start.
        kind = pa.from_numpy_dtype(flat.dtype)
        column = pa.Array.from_buffers(kind, len(flat), [None, pa.py_buffer(flat)])
    elif flat.dtype.kind in "SU":
        # Given the array itself, pyarrow ends each value at its first zero byte.
        column = pa.array(flat.tolist(), pa.from_numpy_dtype(flat.dtype))
    else:
        column = pa.array(flat)
    for axis in range(values.ndim - 1, 0, -1):
        kind = pa.list_(column.type, values.shape[axis])
        count = math.prod(values.shape[:axis])
        column = pa.Array.from_buffers(kind, count, [None], children=[column])
    return column


def _batch(arrays: dict[str, _Stored], start: int, stop: int) -> pa.RecordBatch:
    names, columns = [], []
    for name, array in arrays.items():
        values = array.rows(start, stop)
        for field in values.dtype.names or [None]:
            names.append(field or name)
            columns.append(_column(values[field] if field else values))
    if len(set(names)) < len(names):
        raise ValueError(f"two of its arrays or fields have the same name: {names}")
    return pa.RecordBatch.from_arrays(columns, names)


def describe(root: Path, files: list[Path]) -> Contents:
    with _open(files[0]) as arrays:
        if numbered := [name for name in arrays if re.fullmatch(".+/[0-9]+", name)]:
            raise ValueError(
                f"it has an array for each row, such as {numbered[0]!r}. Save rows of different "
                "lengths as a column of lists in a Parquet file"
            )
        lengths = {name: array.shape[0] for name, array in arrays.items() if array.shape}
        counts = set(lengths.values()) - {1} or set(lengths.values()) or {0}
        if len(counts) > 1:
            raise ValueError(
                f"its arrays have different numbers of rows, {lengths}. Give each the same "
                "number, or one row that all share"
            )
        count = counts.pop()
        packed = any(isinstance(array.stream, zipfile.ZipExtFile) for array in arrays.values())
        return Contents(_batch(arrays, 0, 0).schema, [count], count if packed else 1)


def read(
    root: Path, file: Path, schema: pa.Schema, start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    with _open(file) as arrays, contextlib.ExitStack() as stack:
        for array in arrays.values():
            # Fortran order needs steps back, and each would decompress from the start again.
            if array.fortran and isinstance(array.stream, zipfile.ZipExtFile):
                unpacked = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(array.stream, unpacked)
                array.stream, array.offset = unpacked, 0
        step = rows_in_a_batch(
            sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values())
        )
        for first in range(start, stop, step):
            yield _batch(arrays, first, min(first + step, stop))
