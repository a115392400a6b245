"""Read the cells of a column as one run of values, with the shape of each cell."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rebatch.datasets.casting import cast, is_text
from rebatch.graph.shapes import Dims
from rebatch.runtime.arrays import Array

_LISTS = pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType


@dataclass
class Cells:
    """The shape and the values of a row that has an error mean nothing."""

    values: Array  # of all rows, one after the other
    bounds: Array  # row k has values[bounds[k] : bounds[k + 1]]
    shapes: list[Dims]  # the distinct ones, with None for a size that an empty list hides
    shape_numbers: Array  # each row's place in `shapes`
    errors: dict[int, str]

    def take(self, rows: Array) -> Array:
        """Ascending rows of one size as [rows, size], without a copy if they are neighbours."""
        start, end = self.bounds[rows[0] : rows[0] + 2]
        if start == end or rows[-1] - rows[0] == len(rows) - 1:
            run = self.values[start : start + len(rows) * (end - start)]
            return run.reshape(len(rows), end - start)
        return np.lib.stride_tricks.sliding_window_view(self.values, end - start)[self.bounds[rows]]

    def stacked(self, rows: Array) -> Array:
        """Ascending rows of one shape as [rows, *shape]."""
        return self.take(rows).reshape(len(rows), *self.shapes[self.shape_numbers[rows[0]]])


def layout(kind: pa.DataType) -> tuple[Dims, pa.DataType]:
    """The shape of a cell as far as the column's type fixes it, and the type of its values."""
    if pa.types.is_dictionary(kind):
        return layout(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType):
        order = kind.permutation or range(len(kind.shape))
        return tuple(kind.shape[k] for k in order), kind.value_type
    if isinstance(kind, _LISTS):
        inner, leaf = layout(kind.value_type)
        return (getattr(kind, "list_size", None), *inner), leaf
    return (), kind


def holds_written_lists(kind: pa.DataType, dtype: np.dtype[Any]) -> bool:
    """Whether a cell may be text such as "[1, 2]", which is how a CSV file holds a list."""
    dims, leaf = layout(kind)
    return not dims and is_text(leaf) and not dtype.hasobject


def distinct(table: Array) -> tuple[Array, Array]:
    """One place for each distinct row of a 2-D array, and each row's number among those."""
    if table.dtype.hasobject:
        table = np.unique(table.ravel(), return_inverse=True)[1].reshape(table.shape)
    # Bytes are compared, since 0.0 equals -0.0 and NaN equals nothing.
    raw = np.ascontiguousarray(table).view(np.uint8)
    if (raw == raw[:1]).all():
        return np.arange(min(len(raw), 1)), np.zeros(len(raw), np.intp)
    whole_rows = raw.view(f"V{raw.shape[1]}").ravel()
    return np.unique(whole_rows, return_index=True, return_inverse=True)[1:]


def read(name: str, column: pa.Array, dtype: np.dtype[Any]) -> Cells:
    errors: dict[int, str] = {}
    values, bounds, shapes, numbers = _unnested(column, errors)
    if holds_written_lists(column.type, dtype):
        values, bounds, shapes, numbers = _split(values, errors)
    converted, unfit = cast(values, dtype)
    for row, place in _first_in_rows(unfit, bounds).items():
        value = values[place].as_py()
        shown = repr(value[:40]) if isinstance(value, str) else value
        errors.setdefault(row, f"holds {shown}, which is not a value of the input's type, {dtype}")
    messages = {row: f"The column {name!r} {cause}." for row, cause in errors.items()}
    return Cells(converted, bounds, shapes, numbers, messages)


def join(parts: Sequence[tuple[str, Cells]]) -> Cells:
    """The cells of each row, one after the other, as a vector."""
    errors: dict[int, str] = {}
    for name, part in parts:
        errors = part.errors | errors
        matrices = [k for k, s in enumerate(part.shapes) if sum(n != 1 for n in s) > 1]
        for row in np.flatnonzero(np.isin(part.shape_numbers, matrices)).tolist():
            errors.setdefault(row, f"The column {name!r} holds a matrix, which cannot be joined.")
    bounds = np.sum([part.bounds for _, part in parts], axis=0)
    values = np.empty(bounds[-1], part.values.dtype)
    starts = bounds[:-1]
    for _, part in parts:
        sizes = np.diff(part.bounds)
        shifts = np.repeat(starts - part.bounds[:-1], sizes)
        values[np.arange(len(shifts)) + shifts] = part.values
        starts = starts + sizes
    lengths, numbers = np.unique(np.diff(bounds), return_inverse=True)
    return Cells(values, bounds, [(n,) for n in lengths.tolist()], numbers, errors)


def _unnested(array: pa.Array, errors: dict[int, str]) -> tuple[pa.Array, Array, list[Dims], Array]:
    """Take off one level of lists after the other. `bounds` tells each row's entries at a level."""
    dims, _ = layout(array.type)
    bounds = np.arange(len(array) + 1)
    sizes = np.full((len(array), len(dims)), -1)
    level = 0
    while True:
        if pa.types.is_dictionary(array.type):
            entries = array.dictionary
            if is_text(entries.type):  # Arrow cannot take from a string view
                entries = entries.cast(pa.large_string())
            array = entries.take(array.indices)
        if array.null_count:
            for row in _first_in_rows(array.is_null().to_numpy(zero_copy_only=False), bounds):
                errors.setdefault(row, "has a null in its list" if level else "has no value")
        if level == len(dims):
            break
        kind = array.type
        is_tensor = isinstance(kind, pa.FixedShapeTensorType)
        lists = array.storage if is_tensor else array
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        if dims[level] is None:
            counts = np.diff(bounds)
            sizes[counts > 0, level] = lengths[bounds[:-1][counts > 0]]
            for row in _first_in_rows(lengths != np.repeat(sizes[:, level], counts), bounds):
                errors.setdefault(row, "holds lists of different lengths in one cell")
        bounds, array = _bounds(lengths)[bounds], lists.flatten()
        level += len(kind.shape) if is_tensor else 1
        if is_tensor and kind.permutation and kind.permutation != sorted(kind.permutation):
            order = np.arange(math.prod(kind.shape)).reshape(kind.shape).transpose(kind.permutation)
            array = array.take((np.arange(0, len(array), order.size)[:, None] + order.flat).ravel())
    firsts, numbers = distinct(sizes)
    shapes = [
        tuple(fixed if size < 0 else size for fixed, size in zip(dims, found, strict=True))
        for found in sizes[firsts].tolist()
    ]
    return array, bounds, shapes, numbers


def _split(text: pa.Array, errors: dict[int, str]) -> tuple[pa.Array, Array, list[Dims], Array]:
    """Take text apart into its numbers. Cells of one shape have one outline, such as "[0, 0]"."""
    text = text.cast(pa.large_string()).fill_null("")
    outlines = pc.replace_substring_regex(text, r"[^\[\],\s]+", "0").dictionary_encode()
    shapes = [_outlined(outline) for outline in outlines.dictionary.to_pylist()]
    numbers = outlines.indices.to_numpy()
    unreadable = [k for k, shape in enumerate(shapes) if shape is None]
    for row in np.flatnonzero(np.isin(numbers, unreadable)).tolist():
        cell = text[row].as_py().strip()
        cause = f"holds {cell[:40]!r}, which is neither a number nor a regular list of numbers"
        errors.setdefault(row, cause if cell else "has no value")
    spaced = pc.utf8_trim(pc.replace_substring_regex(text, r"[\[\],\s]+", " "), " ")
    words = pc.split_pattern(pc.if_else(pc.equal(spaced, ""), None, spaced), " ")
    bounds = _bounds(pc.list_value_length(words).fill_null(0).to_numpy())
    return words.flatten(), bounds, [shape or () for shape in shapes], numbers


def _outlined(outline: str) -> Dims | None:
    if "," not in outline:  # as NumPy prints an array
        outline = re.sub(r"(?<=[0\]])\s+(?=[0\[])", ",", outline)
    try:
        return np.array(json.loads(outline), bool).shape
    except (ValueError, RecursionError):
        return None


def _bounds(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _first_in_rows(mask: Array, bounds: Array) -> dict[int, int]:
    """The place of the first marked entry, for each row that has one."""
    places = np.flatnonzero(mask)
    rows, firsts = np.unique(np.searchsorted(bounds, places, "right") - 1, return_index=True)
    return dict(zip(rows.tolist(), places[firsts].tolist(), strict=True))
