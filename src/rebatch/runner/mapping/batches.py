"""Run some rows as one batch, and take the outputs apart into each row's result."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rebatch.errors import ModelError
from rebatch.runner.backend import Backend
from rebatch.runner.mapping.rows import Job
from rebatch.runner.model import BatchedModel, BatchedTensor
from rebatch.runtime.arrays import Array
from rebatch.signature.axes import lengths_name


class Batches:
    def __init__(
        self, model: BatchedModel, backend: Backend, batch: int | None, before: Callable[[], None]
    ) -> None:
        """`before` is called ahead of each run that overwrites a CUDA graph's buffers."""
        self._model, self._backend, self._before = model, backend, before
        self._graph_rows = None if backend.no_cuda_graph else batch  # a graph takes no other number
        self._squeezed = (model.signature and model.signature.squeezed) or {}
        added = {lengths_name(name) for name in model.ragged}
        self._outputs = {n: t for n, t in model.outputs.items() if n not in added}
        self._ragged_axes: dict[str, list[tuple[int, ...]]] = {}  # those that fit every batch yet

    def run(self, jobs: Sequence[Job]) -> list[dict[str, Any]]:
        """Each row's result, in arrays of its own on the host."""
        feeds = [job.feed for job in jobs]
        feeds += feeds[-1:] * ((self._graph_rows or 0) - len(feeds))
        whole = self._call(self._joined(feeds))
        columns = {name: self._column(t, whole, len(feeds)) for name, t in self._outputs.items()}
        for name, axes in self._squeezed.items():
            columns[name] = [_as_squeezed(row, tuple(axes)) for row in columns[name]]
        return [{name: column[k] for name, column in columns.items()} for k in range(len(jobs))]

    def hand_over(self, job: Job) -> dict[str, Any]:
        """The row's result, as the kind of array that the row came as."""
        backend, kind, result = self._backend, job.kind, job.result or {}
        if not kind.on_gpu:
            return {name: kind.from_host(value) for name, value in result.items()}
        with backend.active():
            return {n: backend.give(backend.take(n, v, v.dtype), kind) for n, v in result.items()}

    def _joined(self, feeds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {
            name: feeds[0][name]
            if tensor.batch_axis is None or len(feeds) == 1
            else np.concatenate([feed[name] for feed in feeds], tensor.batch_axis)
            for name, tensor in self._model.inputs.items()
        }

    def _call(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        backend, inputs = self._backend, self._model.inputs
        with backend.active():
            if self._graph_rows:
                self._before()
            taken = {
                name: value
                if inputs[name].dtype is None
                else backend.take(name, value, value.dtype)
                for name, value in feed.items()
            }
            return {name: backend.download(value) for name, value in backend.run(taken).items()}

    def _column(self, output: BatchedTensor, whole: Mapping[str, Any], count: int) -> list[Any]:
        value, axis = whole[output.name], output.batch_axis
        if not isinstance(value, np.ndarray):  # a list, which has an item for each row
            if axis is None or count == 1:
                return [copy.deepcopy(value) for _ in range(count)]
            _require_rows(output.name, (len(value),), 0, count)
            return [[item] for item in value]
        if axis is None:
            return [value.copy() for _ in range(count)]
        if count == 1 and output.axis != "new":
            return [value.copy()]
        _require_rows(output.name, value.shape, axis, count)
        rows = [value[(*[slice(None)] * axis, slice(k, k + 1))] for k in range(count)]
        if output.name in self._model.ragged and count > 1:
            rows = self._trimmed(output, rows, whole[lengths_name(output.name)].reshape(count, -1))
        return [(row[0, ...] if output.axis == "new" else row).copy() for row in rows]

    def _trimmed(self, output: BatchedTensor, rows: list[Array], lengths: Array) -> list[Array]:
        """The lengths belong to the axes that are as long as the longest row."""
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
        return [
            row[tuple(slice(end.get(k)) for k in range(row.ndim))]
            for row, end in zip(rows, ends, strict=True)
        ]


def _as_squeezed(row: Array, axes: tuple[int, ...]) -> Array:
    """Drop the axes that the original drops when their lengths are 1."""
    return row.squeeze(axes) if all(row.shape[axis] == 1 for axis in axes) else row


def _require_rows(name: str, shape: tuple[int, ...], axis: int, count: int) -> None:
    if shape[axis : axis + 1] != (count,):
        raise ModelError(
            f"The output {name!r} has the shape {list(shape)}, which lacks a batch of {count} on "
            f"axis {axis}. Give its batch axis with `axes`."
        )
