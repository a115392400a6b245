"""Match a data set's columns to a model's inputs, and turn record batches into arrays for them."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa

from rebatch.datasets import cells
from rebatch.datasets.casting import can_cast
from rebatch.datasets.fitting import readings
from rebatch.errors import UsageError, quoted, require_known, suggestion
from rebatch.graph.shapes import Dims
from rebatch.runner.model import BatchedModel, BatchedTensor
from rebatch.runtime.arrays import Array


def match(
    inputs: Sequence[str],
    optional: Collection[str],
    outputs: Collection[str],
    columns: Sequence[str],
    mapping: Mapping[str, Sequence[str]],
) -> dict[str, list[str]]:
    """The columns of each input that has any."""
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise UsageError(f"The data has several columns named {quoted(repeated)}. Rename them.")
    require_known(mapping, inputs, "--column", "inputs")
    found = {name: [name] for name in inputs if name in columns}
    for name, patterns in mapping.items():
        if not patterns:
            raise UsageError(f"--column: name at least one column for the input {name!r}.")
        found[name] = [column for pattern in patterns for column in _named(pattern, columns)]
    required = [name for name in inputs if name not in optional]
    if len(required) == len(columns) == 1 and not found:
        found[required[0]] = list(columns)
    used = {column for names in found.values() for column in names}
    passed = [column for column in columns if column not in used]
    if missing := [name for name in required if name not in found]:
        option = shlex.quote(f"{missing[0]}=COLUMN")
        raise UsageError(
            f"The data has no column for {quoted(missing)}. The model needs {quoted(required)}, "
            f"and the columns are {quoted(columns)}.{suggestion(missing[0], passed)} Name a column "
            f"with `--column {option}`, or several with commas to join them into one vector."
        )
    if not found:
        raise UsageError(
            f"None of the columns, {quoted(columns)}, is named like an input, {quoted(inputs)}. "
            "Name one with `--column INPUT=COLUMN`."
        )
    if taken := [column for column in passed if column in ("row", "error", *outputs)]:
        raise UsageError(
            f"The column {taken[0]!r} feeds no input, so it would be copied to the results, which "
            "have a column of that name already. Rename it."
        )
    return {name: found[name] for name in inputs if name in found}


def _named(pattern: str, columns: Sequence[str]) -> list[str]:
    found = [pattern] if pattern in columns else [c for c in columns if fnmatchcase(c, pattern)]
    if not found:
        raise UsageError(
            f"--column: {pattern!r} is not among the columns, which are {quoted(columns)}."
            f"{suggestion(pattern, columns)}"
        )
    return found


@dataclass
class Group:
    """Rows that agree in their shapes and in their shared inputs."""

    positions: Array  # their places in the record batch, ascending
    # By input, as [rows, *the original's shape for one row]. They may be read-only.
    arrays: dict[str, Array]


@dataclass
class Feeds:
    groups: list[Group]
    errors: dict[int, str]  # why a row cannot be fed, by its place


class Matching:
    """A model's inputs with their columns. What the schema shows to be wrong is a `UsageError`."""

    def __init__(
        self, model: BatchedModel, schema: pa.Schema, mapping: Mapping[str, Sequence[str]]
    ) -> None:
        for name, tensor in model.inputs.items():
            _dtype(name, tensor)
        states = model.state.values()
        found = match(list(model.inputs), states, model.outputs, schema.names, mapping)
        self._sources = [_Source(model.inputs[n], names, schema) for n, names in found.items()]
        used = {column for names in found.values() for column in names}
        self.passed: list[str] = [column for column in schema.names if column not in used]

    def feeds(self, batch: pa.RecordBatch) -> Feeds:
        read = {source.tensor: source.read(batch) for source in self._sources}
        errors: dict[int, str] = {}
        for column in read.values():
            errors = column.errors | errors
        good = np.delete(np.arange(len(batch)), list(errors))
        groups = []
        for alike in _parted(good, np.stack([c.shape_numbers[good] for c in read.values()], 1)):
            parts = [alike]
            for shared in (column for tensor, column in read.items() if tensor.axis == "shared"):
                parts = [part for rows in parts for part in _parted(rows, shared.take(rows))]
            for rows in parts:
                arrays = {tensor.name: column.stacked(rows) for tensor, column in read.items()}
                groups.append(Group(rows, arrays))
        return Feeds(groups, dict(sorted(errors.items())))


def _parted(rows: Array, keys: Array) -> list[Array]:
    """Divide rows into those with equal keys."""
    firsts, numbers = cells.distinct(keys)
    if len(firsts) <= 1:
        return [rows] * len(firsts)
    return np.split(rows[np.argsort(numbers, kind="stable")], np.bincount(numbers).cumsum()[:-1])


def _dtype(name: str, tensor: BatchedTensor) -> np.dtype[Any]:
    if tensor.dtype is None:
        raise UsageError(f"The input {name!r} is a sequence or a map, which no column can feed.")
    return tensor.dtype


class _Source:
    """The columns that feed one input."""

    def __init__(self, tensor: BatchedTensor, columns: list[str], schema: pa.Schema) -> None:
        self.tensor, self._columns, self._dtype = tensor, columns, _dtype(tensor.name, tensor)
        stored: list[Dims] = []
        for column in columns:
            kind = schema.field(column).type
            dims, leaf = cells.layout(kind)
            if not can_cast(leaf, self._dtype):
                takes = "strings" if self._dtype.hasobject else self._dtype
                raise UsageError(
                    f"The column {column!r} holds {leaf} values, but the input {tensor.name!r} "
                    f"takes {takes}."
                )
            if not (cells.holds_written_lists(kind, self._dtype) or pa.types.is_null(kind)):
                stored.append(dims)
        self._stored: Dims = ()
        if len(stored) == len(columns):
            sizes = [None if None in dims else prod(filter(None, dims)) for dims in stored]
            joined = None if None in sizes else sum(filter(None, sizes))
            self._stored = stored[0] if len(columns) == 1 else (joined,)
            if not readings(self._stored, tensor):
                raise UsageError(self._misfit(self._stored))

    def read(self, batch: pa.RecordBatch) -> cells.Cells:
        """The cells, with the shapes in which the input takes them."""
        parts = [(name, cells.read(name, batch[name], self._dtype)) for name in self._columns]
        found = parts[0][1] if len(parts) == 1 else cells.join(parts)
        shapes: dict[Dims, int] = {}
        numbers = np.full(len(found.shapes), -1)
        for k, cell in enumerate(found.shapes):
            if len(fitting := readings(cell, self.tensor, self._stored)) == 1:
                numbers[k] = shapes.setdefault(fitting.pop(), len(shapes))
        misfits = {k: self._misfit(found.shapes[k]) for k in np.flatnonzero(numbers < 0)}
        numbers = numbers[found.shape_numbers]
        for row in np.flatnonzero(numbers < 0).tolist():
            found.errors.setdefault(row, misfits[found.shape_numbers[row]])
        return cells.Cells(found.values, found.bounds, list(shapes), numbers, found.errors)

    def _misfit(self, cell: Dims) -> str:
        names, dims = quoted(self._columns, 5), self.tensor.row_dims
        who = f"The column {names} has" if len(self._columns) == 1 else f"Joined, {names} have"
        what = f"the shape {_shown(cell)}" if cell else "a single value"
        takes = f"a batch on axis {self.tensor.axis}" if dims is None else _shown(dims)
        is_flat = dims is not None and dims.count(None) > max(len(cell), 1)
        advice = " Store nested lists, which show each of the open sizes." if is_flat else ""
        return f"{who} {what} in a row, but the input {self.tensor.name!r} takes {takes}.{advice}"


def _shown(dims: Dims) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in dims)}]"
