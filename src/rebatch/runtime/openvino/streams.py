"""Run the shares of a batch on OpenVINO's own threads, which never wait for Python's lock."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.openvino.compiled import Request, Shapes
from rebatch.runtime.openvino.session import OpenVinoSession
from rebatch.runtime.shares import RowAxes, Shares, part_bounds

Index = tuple[Any, ...]

_MIN_QUEUED = 64  # parts that are handed over at once, so that no thread runs out of work


class Streams(AnySession):
    """Runs inputs with the shapes of its first call on a fixed schedule, and others in `Shares`.

    The `session` has fixed shapes, and one caller for each of the `threads`.
    """

    def __init__(
        self, session: OpenVinoSession, axes: RowAxes, threads: int, tile: int | None
    ) -> None:
        self._session, self._axes, self._threads, self._tile = session, axes, threads, tile
        self._shares = Shares(session.call, axes, threads, tile)
        self._shapes: Shapes | None = None
        self._schedule: _Schedule | None = None
        self._process = os.getpid()  # the child of a fork cannot use its parent's requests

    def call(self, feed: Mapping[str, Array]) -> Row:
        session = self._session
        inputs = session.checked(feed)
        shapes = tuple([array.shape for array in inputs])
        if self._shapes is None or self._process != os.getpid():
            self._schedule, self._shapes = self._plan(inputs), shapes
            self._process = os.getpid()
        if self._schedule is None or shapes != self._shapes:
            return self._shares.call(feed)
        try:
            return dict(zip(session.outputs, self._schedule.run(inputs), strict=True))
        except BaseException as error:
            self._schedule.abandon()
            self._shapes = None
            if isinstance(error, Exception):
                raise session.failure(error) from error
            raise

    def _plan(self, inputs: Sequence[Array]) -> _Schedule | None:
        """Return None unless each output has a fixed shape, with the rows on its batch axis."""
        session, axes = self._session, self._axes
        input_axes = [axes.inputs.get(name) for name in session.inputs]
        output_axes = [axes.outputs.get(name) for name in session.outputs]
        sizes = {a.shape[k:][:1] for a, k in zip(inputs, input_axes, strict=True) if k is not None}
        if len(sizes) != 1 or sizes == {()} or None in output_axes:
            return None
        (rows,) = sizes.pop()
        schedule = _Schedule(queued=max(_MIN_QUEUED, 4 * self._threads))
        for start, stop in itertools.pairwise(part_bounds(rows, self._threads, self._tile)):
            taken = [_rows(axis, start, stop) for axis in input_axes]
            shapes = tuple(array[index].shape for array, index in zip(inputs, taken, strict=True))
            if (compiled := session.compiled_for(shapes)).outputs is None:
                return None
            whole = []
            for (shape, dtype), axis in zip(compiled.outputs, output_axes, strict=True):
                if axis is None or shape[axis:][:1] != (stop - start,):
                    return None
                whole.append(((*shape[:axis], rows, *shape[axis + 1 :]), dtype))
            if schedule.outputs not in ([], whole):
                return None
            schedule.outputs = whole
            slot = shapes, len(schedule.parts) % schedule.queued
            if slot not in schedule.requests:
                schedule.requests[slot] = compiled.request()
            filled = [_rows(axis, start, stop) for axis in output_axes]
            schedule.parts.append((schedule.requests[slot], taken, filled))
        return schedule


class _Schedule:
    """For each part of a batch, its request and its place in each input and output."""

    def __init__(self, queued: int) -> None:
        self.queued = queued
        self.requests: dict[object, Request] = {}
        self.parts: list[tuple[Request, list[Index], list[Index]]] = []
        self.outputs: list[tuple[tuple[int, ...], np.dtype[Any]]] = []

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        results = [np.empty(shape, dtype) for shape, dtype in self.outputs]
        for number, (request, taken, filled) in enumerate(self.parts):
            if number >= self.queued:
                _finish(self.parts[number - self.queued][0])
            request.give(
                [array[index] for array, index in zip(inputs, taken, strict=True)],
                [array[index] for array, index in zip(results, filled, strict=True)],
            )
            request.raw.start_async()
        for request, _, _ in self.parts[-self.queued :]:
            _finish(request)
        return results

    def abandon(self) -> None:
        for request in self.requests.values():
            request.abandon()


def _finish(request: Request) -> None:
    request.raw.wait()
    request.collect()


def _rows(axis: int | None, start: int, stop: int) -> Index:
    return (...,) if axis is None else (*[slice(None)] * axis, slice(start, stop))
