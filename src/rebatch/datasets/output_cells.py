"""Turn an output of the model into the cells of an Arrow column, and a cell back into an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rebatch.errors import ModelError
from rebatch.runner.mapping.batches import Column, as_squeezed
from rebatch.runner.model import BatchedTensor
from rebatch.runtime.arrays import Array


class OutputCells:
    """A cell holds one row's value without its batch axis, as lists nested once for each axis.

    The lists have no fixed size, because pyarrow cannot read a null of such a type from Parquet.
    They have 64-bit offsets, so that a column of any size can be joined.
    """

    def __init__(self, output: BatchedTensor, squeezed: tuple[int, ...] = ()) -> None:
        """Cells keep the `squeezed` axes, so that all of a column have the same depth."""
        self._output, self._squeezed = output, squeezed
        self._axis = output.axis if isinstance(output.axis, int) else None

    def type(self, example: Any) -> pa.DataType | None:
        """The column's type, from one row's value, or without one from what the model declares."""
        dtype, dims = self._output.dtype, self._output.row_dims
        if dtype is None:
            return _sequence_type(example) if example else None
        if example is not None and (dims is None or not self._squeezed):
            dims = example.shape
        return None if dims is None else _nested(dtype, len(dims) - (self._axis is not None))

    def parts(self, column: Column, type: pa.DataType) -> list[Any]:
        """Some rows as `joined` takes them. This raises if they do not fit the type."""
        if self._output.dtype is None:
            is_map = pa.types.is_map(type)
            return [row[0] if is_map else [item.tolist() for item in row] for row in column]
        rank = _depth(type) + (self._axis is not None)
        if isinstance(column, np.ndarray):
            return [self._without_batch_axis(column, rank)]
        return [self._without_batch_axis(row[None], rank) for row in column]

    def value(self, cell: pa.Scalar) -> Any:
        """What the original returns for the row. An empty list hides the sizes inside it."""
        if pa.types.is_map(cell.type):
            return [dict(cell.as_py())]
        if self._output.dtype is None:
            return [_array(item) for item in cell.values]
        array = _array(cell).astype(self._output.dtype)
        array = array if self._axis is None else np.expand_dims(array, self._axis)
        return as_squeezed(array, self._squeezed)

    def _without_batch_axis(self, stack: Array, rank: int) -> Array:
        """[rows, *one row's shape] -> [rows, *a cell's shape]"""
        if self._squeezed and stack.ndim - 1 == rank - len(self._squeezed):
            stack = np.expand_dims(stack, [axis % rank + 1 for axis in self._squeezed])
        shape, axis = stack.shape[1:], self._axis
        if len(shape) != rank or (axis is not None and shape[axis] != 1):
            batch = "" if axis is None else f", with the size 1 on axis {axis}"
            raise ModelError(
                f"The output {self._output.name!r} has the shape {list(shape)}, and its column "
                f"takes {rank} axes{batch}."
            )
        return stack if axis is None else stack.squeeze(axis + 1)


def joined(parts: Sequence[Any], type: pa.DataType) -> pa.Array:
    """One array of the cells in `parts`, which come from `OutputCells.parts`."""
    if not parts or not isinstance(parts[0], np.ndarray):
        return pa.array(parts, type)
    values = np.concatenate(parts, axis=None)
    cells = pa.array(values.astype(_stored(values.dtype), copy=False), _nested(values.dtype, 0))
    shapes = np.array([part.shape for part in parts])
    lists = shapes.cumprod(axis=1)  # the number of lists that each part has at each depth
    for axis in range(shapes.shape[1] - 1, 0, -1):
        offsets = np.zeros(lists[:, axis - 1].sum() + 1, np.int64)
        np.repeat(shapes[:, axis], lists[:, axis - 1]).cumsum(out=offsets[1:])
        cells = pa.LargeListArray.from_arrays(offsets, cells)
    return cells


def _stored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Few readers of Parquet know float16, and none bfloat16 or float8. float32 holds them all."""
    return np.dtype(np.float32) if dtype.kind in "fV" and dtype.itemsize < 4 else dtype


def _nested(dtype: np.dtype[Any], depth: int) -> pa.DataType:
    if depth > 0:
        return pa.large_list(_nested(dtype, depth - 1))
    return pa.large_string() if dtype.hasobject else pa.from_numpy_dtype(_stored(dtype))


def _depth(type: pa.DataType) -> int:
    return 1 + _depth(type.value_type) if pa.types.is_large_list(type) else 0


def _sequence_type(example: list[Any]) -> pa.DataType:
    item = example[0]
    if isinstance(item, dict):  # ZipMap gives one map for each row, from a class to its score
        return pa.map_(pa.array(list(item)).type, pa.float32())
    return _nested(item.dtype, item.ndim + 1)


def _array(cell: pa.Scalar) -> Array:
    values, shape = pa.repeat(cell, 1), []
    while pa.types.is_large_list(values.type):
        shape.append(len(values[0]) if len(values) else 0)
        values = values.flatten()
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
