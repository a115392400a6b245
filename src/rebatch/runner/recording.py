"""Save a sample of the rows that a runner steps, in the form that the setting `inputs` reads."""

from __future__ import annotations

import contextlib
import heapq
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rebatch.errors import UsageError
from rebatch.files import atomic
from rebatch.runner.backend import Backend, Tensor
from rebatch.runner.model import BatchedModel
from rebatch.runner.moving import picked
from rebatch.runtime.arrays import Array, Row, row_bytes, storable
from rebatch.signature.rows import split

ROWS = 4096
_MOST_BYTES = 256 << 20
_MARK = b"rows recorded by rebatch"  # the archive's comment


class _Kept(NamedTuple):
    lot: float
    number: int  # among all rows that were stepped
    row: Row


class Recording:
    """Each row draws a lot and the highest are kept, so all steps of a run are equally likely."""

    def __init__(self, model: BatchedModel, backend: Backend, path: Path, limit: int) -> None:
        if not isinstance(limit, int | np.integer) or limit < 1:
            raise UsageError(f"limit must be a number of rows, 1 or more, and is {limit!r}.")
        self._backend, self._path, self._limit = backend, path, limit
        self._inputs = {name: t for name, t in model.inputs.items() if t.dtype is not None}
        self._rng = np.random.default_rng(0)
        self._kept: list[_Kept] = []  # a heap
        self._seen, self._bytes, self._highest_dropped = 0, 0, -1.0
        with atomic.staging(path):  # a wrong path shows now, and not after the run
            self._require_ours()

    def add(self, feed: Mapping[str, Tensor], count: int) -> None:
        """Take the inputs and states of a call. Only the rows that are kept are copied."""
        lots = self._rng.random(count)
        chosen = np.flatnonzero(lots > self._highest_dropped)
        chosen = chosen[np.argsort(lots[chosen])[-self._limit :]]
        if len(chosen):
            tensors = picked({name: feed[name] for name in self._inputs}, self._inputs, chosen)
            columns = {
                name: split(self._backend.download(tensor), self._inputs[name].axis, len(chosen))
                for name, tensor in tensors.items()
            }
            for k, at in enumerate(chosen.tolist()):
                row = {name: column[k].copy() for name, column in columns.items()}
                self._keep(_Kept(lots[at], self._seen + at, row))
        self._seen += count

    def save(self) -> None:
        """A run without a step leaves the path as it is."""
        if not (rows := [kept.row for kept in sorted(self._kept, key=lambda kept: kept.number)]):
            return
        self._require_ours()
        with atomic.staging(self._path) as staged:
            write_rows(staged, rows)
            atomic.move(staged, self._path)

    def _keep(self, new: _Kept) -> None:
        if new.lot <= self._highest_dropped:
            return
        heapq.heappush(self._kept, new)
        self._bytes += row_bytes(new.row)
        while len(self._kept) > (self._limit if self._bytes <= _MOST_BYTES else 1):
            dropped = heapq.heappop(self._kept)
            self._bytes, self._highest_dropped = self._bytes - row_bytes(dropped.row), dropped.lot

    def _require_ours(self) -> None:
        if not atomic.would_destroy(self._path):
            return
        if self._path.is_file():
            with (
                contextlib.suppress(OSError, zipfile.BadZipFile),
                zipfile.ZipFile(self._path) as old,
            ):
                if old.comment == _MARK:
                    return
        raise UsageError(
            f"{self._path} exists, and is not a runner's recording. Move it, or give another path."
        )


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """Save rows as the setting `inputs` reads them."""
    # `np.savez` would take an input that is named `file` for its own keyword.
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = _MARK
        for name in rows[0]:
            for key, array in _members(name, [row[name] for row in rows]).items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, storable(array))


def _members(name: str, column: list[Array]) -> dict[str, Array]:
    if len({array.shape for array in column}) == 1:
        return {name: np.stack(column)}
    return {f"{name}/{k}": array for k, array in enumerate(column)}
