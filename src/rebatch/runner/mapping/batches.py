"""Run some rows as one batch, and take the outputs apart into each row's result."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rebatch.errors import ModelError
from rebatch.results import Padding
from rebatch.runner.backend import Backend
from rebatch.runner.libraries import NUMPY, Kind
from rebatch.runner.mapping.rows import Entry, bytes_of
from rebatch.runner.model import BatchedModel, BatchedTensor
from rebatch.runner.states import States
from rebatch.runtime.arrays import Array
from rebatch.runtime.rows import join_padded, without_padding
from rebatch.signature.axes import lengths_name

# One output of some rows: an array of the shape [rows, *one row's shape], or else a list of rows.
Column = Array | list[Any]


class Batches:
    def __init__(
        self,
        model: BatchedModel,
        backend: Backend,
        batch: int | None = None,
        states: States | None = None,
    ) -> None:
        """`batch` and `states` are the runner's, whose CUDA graph is used if it has one."""
        self._model, self._backend, self._states = model, backend, states
        # A graph takes no other number of rows, so a smaller batch repeats its last row.
        self._graph_rows = 0 if backend.no_cuda_graph else batch or 0
        self._outputs, self._squeezed = model.row_outputs, model.squeezed
        self._ragged_axes: dict[str, list[tuple[int, ...]]] = {}  # the candidates that remain
        self._has_equal_results = not model.ragged and all(
            t.is_numeric for t in self._outputs.values()
        )

    def run(self, entries: Sequence[Entry]) -> list[dict[str, Any]]:
        """Each row's result, in arrays of its own on the host."""
        filled = [*entries, *[entries[-1]] * (self._graph_rows - len(entries))]
        claim = self._model.padding if self._pads(entries) else None
        whole = self._call(self._joined([entry.feed for entry in filled], claim))
        results: list[dict[str, Any]] = [{} for _ in entries]
        for name, output in self._outputs.items():
            column = self._column(output, whole, len(filled))
            if isinstance(column, np.ndarray) and column.ndim == 1:  # its items would be scalars
                column = [column[k, ...] for k in range(len(entries))]
            is_tensor = isinstance(column[0], np.ndarray)
            if is_tensor and claim and (trims := claim.outputs.get(name)):
                column = [
                    without_padding(row, {t.axis: t.size(entry.length or 0) for t in trims})
                    for entry, row in zip(entries, column, strict=False)
                ]
            if is_tensor and (axes := self._squeezed.get(name)):
                column = [as_squeezed(row, axes) for row in column]
            for result, row in zip(results, column, strict=False):
                result[name] = row.copy() if is_tensor else copy.deepcopy(row)
        return results

    def run_stacked(
        self, like: Entry, arrays: Mapping[str, Array], rows: slice
    ) -> dict[str, Column]:
        """Run `rows` of `arrays`, which all have the shapes and the shared inputs of `like`."""
        count, feed = rows.stop - rows.start, like.feed.copy()
        filled = max(count, self._graph_rows)
        for name, first in like.feed.items():
            if (axis := self._model.inputs[name].batch_axis) is None:
                continue
            stack = first[None]
            if name in arrays:
                stack = arrays[name][rows].reshape(count, *first.shape)
            if len(stack) < filled:
                stack = stack[np.minimum(np.arange(filled), len(stack) - 1)]
            # The rows take the place of the batch axis: [rows, a, 1, b] -> [a, rows, b].
            feed[name] = np.ascontiguousarray(np.swapaxes(stack, 0, axis + 1)[0])
        whole = self._call(feed)
        return {n: self._column(t, whole, filled)[:count] for n, t in self._outputs.items()}

    def result_bytes(
        self, entries: Sequence[Entry], results: Sequence[dict[str, Any]]
    ) -> list[int]:
        """The memory that each result of one batch takes."""
        if self._has_equal_results and not self._pads(entries):
            return [sum(map(bytes_of, results[0].values()))] * len(results)
        return [sum(map(bytes_of, result.values())) for result in results]

    def hand_over(self, result: dict[str, Any], kind: Kind) -> dict[str, Any]:
        """The row's result, as the kind of array that the row came as."""
        backend = self._backend
        if kind is NUMPY:
            return result
        if not kind.on_gpu:
            return {name: kind.from_host(value) for name, value in result.items()}
        with backend.active():
            return {n: backend.give(backend.take(n, v, v.dtype), kind) for n, v in result.items()}

    def _pads(self, entries: Sequence[Entry]) -> bool:
        return self._model.padding is not None and len({entry.length for entry in entries}) > 1

    def _joined(self, feeds: Sequence[Mapping[str, Any]], claim: Padding | None) -> dict[str, Any]:
        def joined(name: str, axis: int | None) -> Any:
            if axis is None or len(feeds) == 1:
                return feeds[0][name]
            rows = [feed[name] for feed in feeds]
            if claim and name in claim.inputs:
                return join_padded(rows, axis, claim.masks.get(name, 0))
            return np.concatenate(rows, axis)

        return {name: joined(name, t.batch_axis) for name, t in self._model.inputs.items()}

    def _call(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        backend = self._backend
        tensors = [name for name, t in self._model.inputs.items() if t.dtype is not None]
        with backend.active():
            if self._states:
                self._states.detach()
            taken = {n: backend.take(n, v, None) if n in tensors else v for n, v in feed.items()}
            return {name: backend.download(value) for name, value in backend.run(taken).items()}

    def _column(self, output: BatchedTensor, whole: Mapping[str, Any], count: int) -> Column:
        value, axis = whole[output.name], output.batch_axis
        if not isinstance(value, np.ndarray):  # a list, which has an item for each row
            if axis is None or count == 1:
                return [value] * count
            _require_rows(output.name, (len(value),), 0, count)
            return [[item] for item in value]
        if axis is None or (count == 1 and output.axis != "new"):
            return value[None] if count == 1 else np.broadcast_to(value, (count, *value.shape))
        _require_rows(output.name, value.shape, axis, count)
        stack = np.swapaxes(value[None], 0, axis + 1)  # [a, rows, b] -> [rows, a, 1, b]
        if output.name not in self._model.ragged or count == 1:
            return value if output.axis == "new" else stack
        lengths = whole[lengths_name(output.name)].reshape(count, -1)
        rows = self._trimmed(output, list(stack), lengths)
        return [row[0, ...] for row in rows] if output.axis == "new" else rows

    def _trimmed(self, output: BatchedTensor, rows: list[Array], lengths: Array) -> list[Array]:
        """Remove the padding. The lengths belong to axes that are as long as the longest row."""
        shape, longest = rows[0].shape, lengths.max(axis=0).tolist()
        if (lengths == longest).all():
            return rows
        others = [k for k in range(len(shape)) if k != output.batch_axis]
        known = self._ragged_axes.get(output.name) or itertools.combinations(others, len(longest))
        fitting = [axes for axes in known if [shape[k] for k in axes] == longest]
        if len(fitting) > 1 and output.dims and len(output.dims) == len(shape):
            fitting = [axes for axes in fitting if all(output.dims[k] is None for k in axes)]
        self._ragged_axes[output.name] = fitting
        if len(fitting) != 1:  # the rows then run alone, and so without padding
            raise ModelError(f"It is not clear on which axes {output.name!r} is padded.")
        ends = [dict(zip(fitting[0], sizes, strict=True)) for sizes in lengths.tolist()]
        return [without_padding(row, end) for row, end in zip(rows, ends, strict=True)]


def as_squeezed(row: Array, axes: tuple[int, ...]) -> Array:
    """Drop the axes that the original drops when their lengths are 1."""
    return row.squeeze(axes) if all(row.shape[axis] == 1 for axis in axes) else row


def _require_rows(name: str, shape: tuple[int, ...], axis: int, count: int) -> None:
    if shape[axis : axis + 1] != (count,):
        raise ModelError(
            f"The output {name!r} has the shape {list(shape)}, which lacks a batch of {count} on "
            f"axis {axis}. Give its batch axis with `axes`."
        )
