"""Check and copy the rows that a caller gives, and say which of them can share a batch."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebatch.errors import RebatchError, UsageError
from rebatch.runner import libraries
from rebatch.runner.backend import Backend
from rebatch.runner.checks import check_names, check_shape, check_type
from rebatch.runner.libraries import NUMPY, Kind
from rebatch.runner.model import BatchedModel, BatchedTensor
from rebatch.runner.states import States
from rebatch.runtime.arrays import Array, digest
from rebatch.signature import padding


@dataclass(eq=False, slots=True)
class Entry:
    """One row on its way through `map`."""

    feed: dict[str, Any]  # a batch of one row, on the host
    kind: Kind
    group: Hashable  # equal for rows that can share a batch
    length: int | None  # set if the row may be padded
    size: int  # the number of values that the row does not share, a measure of its work
    nbytes: int
    result: dict[str, Any] | RebatchError | None = None
    result_bytes: int = 0


class _Pattern:
    """The names, types and shapes of a row that passed the checks, which a row like it passes too.

    For a small model, the checks take longer than the row's part of a batch.
    """

    def __init__(self, row: Mapping[str, Array], entry: Entry) -> None:
        self._arrays = [(n, v.dtype, v.shape, entry.feed[n].ndim > v.ndim) for n, v in row.items()]
        self._left_out = {name: value for name, value in entry.feed.items() if name not in row}
        self._group, self._size, self._nbytes = entry.group, entry.size, entry.nbytes

    def read(self, row: Any) -> Entry | None:
        """None unless the row fits."""
        if type(row) is not dict or len(row) != len(self._arrays):
            return None
        feed = self._left_out.copy()
        for name, dtype, shape, lacks_axis in self._arrays:
            value = row.get(name)
            if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                return None
            feed[name] = value.copy()[None] if lacks_axis else value.copy()
        return Entry(feed, NUMPY, self._group, None, self._size, self._nbytes)


class RowReader:
    def __init__(self, model: BatchedModel, backend: Backend, states: States | None = None) -> None:
        """A state that a row leaves out has the first value that `states` gives it."""
        self._model, self._backend, self._states = model, backend, states
        self._axes = {name: tensor.axis for name, tensor in model.inputs.items()}
        # The last value of each shared input, which rows mostly repeat and then hold only once.
        self._shared: dict[str, Array] = {}
        self._digests: dict[str, bytes] = {}
        self._padded = {
            name: [padding.batched_axis(k, self._axes[name]) for k in axes]
            for name, axes in (model.padding.inputs if model.padding else {}).items()
        }
        self._described = [(n, f"The input {n!r}", t) for n, t in model.inputs.items()]
        # A pattern serves only if a row's shapes alone decide its group and its memory.
        self._goes_by_shape = not model.padding and all(
            t.batch_axis is not None and t.is_numeric for t in model.inputs.values()
        )
        self._pattern: _Pattern | None = None

    def read(self, number: int, row: Any) -> Entry:
        """`number` must differ between the rows that may meet in a batch."""
        if self._pattern and (entry := self._pattern.read(row)):
            return entry
        entry = self._checked(number, row)
        if self._goes_by_shape and all(type(value) is np.ndarray for value in row.values()):
            self._pattern = _Pattern(row, entry)
        return entry

    def _checked(self, number: int, row: Any) -> Entry:
        inputs = self._model.inputs
        if type(row) is not dict or row.keys() != inputs.keys():
            optional = dict.fromkeys(self._states.declared if self._states else ())
            given = {**optional, **row} if isinstance(row, Mapping) else row
            check_names(given, inputs, {})
        feed: dict[str, Any] = {}
        kind, size, nbytes = NUMPY, 0, 0
        for name, what, declared in self._described:
            if declared.dtype is None:
                feed[name] = row[name]
                continue
            if name not in row and self._states:
                array = self._states.first_value(name)
            else:
                value = row[name]
                if type(value) is not np.ndarray and not kind.on_gpu:
                    found = libraries.kind_of(what, value)
                    kind = found if found.on_gpu or kind is NUMPY else kind
                array = self._batch_of_one(what, self._copied(what, value, declared), declared)
            if declared.batch_axis is None and _same(last := self._shared.get(name), array):
                feed[name] = last
                continue
            feed[name] = array
            nbytes += bytes_of(array)
            if declared.batch_axis is None:
                self._shared[name], self._digests[name] = array, digest(array)
            else:
                size += array.size
        claim = self._model.padding
        length = padding.length_of(feed, claim, self._axes) if claim else None
        group = tuple(self._common(name, feed[name], number, length is not None) for name in feed)
        return Entry(feed, kind, group, length, max(size, 1), nbytes)

    def _common(self, name: str, value: Any, number: int, may_pad: bool) -> Hashable:
        """What the rows of one batch must agree on in this input."""
        declared = self._model.inputs[name]
        if declared.dtype is None:  # a list or a map cannot be joined with another
            return number
        if declared.batch_axis is None:
            return value.shape, self._digests[name]
        if may_pad and (axes := self._padded.get(name)):
            return tuple(None if k in axes else size for k, size in enumerate(value.shape))
        return tuple(value.shape)

    def _copied(self, what: str, value: Any, declared: BatchedTensor) -> Array:
        """The caller may fill the same buffer with the next row."""
        if type(value) is np.ndarray and value.dtype == declared.dtype:
            return value.copy()
        if libraries.gpu_of(what, value) is None:
            array = libraries.to_host(what, value, declared.dtype).copy()
        else:
            with self._backend.active():
                array = self._backend.download(self._backend.take(what, value, declared.dtype))
        check_type(what, array, declared)
        return array

    def _batch_of_one(self, what: str, array: Array, declared: BatchedTensor) -> Array:
        axis, dims = declared.batch_axis, declared.dims
        # Only a signature tells a new axis from one that the original has.
        unsigned = self._model.signature is None and axis == 0
        if declared.axis == "new" or (unsigned and dims and array.ndim == len(dims) - 1):
            check_shape(what, array.shape, None if dims is None else dims[1:], None)
            return array[None]
        check_shape(what, array.shape, declared.row_dims, None)
        if dims is None and axis is not None and array.shape[axis : axis + 1] != (1,):
            raise UsageError(
                f"{what} has the shape {list(array.shape)}, and one row has the size 1 on axis "
                f"{axis}."
            )
        return array


def bytes_of(value: Any) -> int:
    """Roughly the memory that an input or output takes."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(bytes_of, value.flat)) if value.dtype == object else 0)
    if isinstance(value, list):
        return sum(map(bytes_of, value))
    if isinstance(value, dict):
        return 100 * len(value)
    return len(value) if isinstance(value, str | bytes) else 8


def _same(last: Array | None, array: Array) -> bool:
    """Bytes are compared, since 0.0 equals -0.0. Strings are left to their digest."""
    if last is None or last.shape != array.shape or array.dtype == object:
        return False
    return np.array_equal(last.reshape(-1).view(np.uint8), array.reshape(-1).view(np.uint8))
