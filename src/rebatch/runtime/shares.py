"""Give each thread a share of the rows, in place of a pool that divides every operator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.faults import RunError
from rebatch.runtime.rows import join_padded, take_rows
from rebatch.runtime.workers import Workers


@dataclass(frozen=True)
class RowAxes:
    """The batch axis of each input and output that has one. All rows share the others."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    uneven: Container[str] = ()  # the outputs that are lists, or padded to their longest row


class Shares(AnySession):
    """Runs a batch through `call`, which takes one thread and may be called from several at once.

    With `tile`, no call gets more rows than that, so that activations stay in a core's cache.
    """

    def __init__(
        self,
        call: Callable[[Mapping[str, Array]], Row],
        axes: RowAxes,
        threads: int,
        tile: int | None = None,
    ) -> None:
        self._call, self._axes, self._threads, self._tile = call, axes, threads, tile
        self._workers = Workers(threads)

    def call(self, feed: Mapping[str, Array]) -> dict[str, Any]:
        return self.in_tiles(feed, self._tile)

    def in_tiles(self, feed: Mapping[str, Array], tile: int | None) -> dict[str, Any]:
        axes = self._axes
        sizes = {_size(feed.get(name), axis) for name, axis in axes.inputs.items()}
        if len(sizes) != 1:  # the model itself reports inputs that do not fit together
            return self._call(feed)
        bounds = part_bounds(sizes.pop(), self._threads, tile)
        if (count := len(bounds) - 1) == 1:
            return self._call(feed)
        copied = {n: _Copied(n, k, bounds) for n, k in axes.outputs.items() if n not in axes.uneven}
        uneven: dict[str, list[Any]] = {n: [None] * count for n in axes.outputs if n not in copied}
        whole: dict[str, Any] = {}

        def run_part(number: int) -> None:
            rows = slice(bounds[number], bounds[number + 1])
            part = {name: take_rows(feed[name], axis, rows) for name, axis in axes.inputs.items()}
            results = self._call({**feed, **part})
            for name, output in copied.items():
                output.put(number, results[name])
            for name, parts in uneven.items():
                parts[number] = results[name]
            if number == 0:  # this gives the order of the outputs, and those that all rows share
                whole.update(results)

        self._workers.run(run_part, count)
        for name, axis in axes.outputs.items():
            whole[name] = copied[name].whole if name in copied else _joined(uneven[name], axis)
        return whole


def part_bounds(rows: int, threads: int, tile: int | None) -> list[int]:
    """Where each part starts, and the end. All threads get equally many, of similar sizes."""
    turns = -(-rows // (threads * tile)) if tile else 1
    count = max(1, min(rows, turns * threads))
    return [rows * number // count for number in range(count + 1)]


class _Copied:
    """An output into which each thread copies its part while that is still in its cache."""

    def __init__(self, name: str, axis: int, bounds: Sequence[int]) -> None:
        self._name, self._axis, self._bounds = name, axis, bounds
        self._lock = threading.Lock()
        self.whole: Array | None = None

    def put(self, number: int, part: Array) -> None:
        axis, (start, stop) = self._axis, self._bounds[number : number + 2]
        with self._lock:
            if self.whole is None:
                shape = (*part.shape[:axis], self._bounds[-1], *part.shape[axis + 1 :])
                self.whole = np.empty(shape, part.dtype)
        place = take_rows(self.whole, axis, slice(start, stop))
        if place.shape != part.shape:
            raise RunError(
                f"The output {self._name!r} has the shape {list(part.shape)} for {stop - start} "
                f"rows, and {list(place.shape)} is needed to join the threads' shares on its axis "
                f"{axis}. If it is ragged, convert the original with --pad-ragged. Otherwise load "
                "the file with shares=False."
            )
        place[...] = part


def _joined(parts: list[Any], axis: int) -> Any:
    """Join the parts of a list with an item for each row, or of a padded output."""
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    return join_padded(parts, axis)


def _size(array: Any, axis: int) -> int:
    shape = getattr(array, "shape", ())
    return shape[axis] if axis < len(shape) else 0
