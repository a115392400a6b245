"""Take the batched model's results apart into rows, checking their types and shapes."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence

import numpy as np

from rebatch.runtime.arrays import Array, Row
from rebatch.settings import Axis
from rebatch.signature.axes import BATCH, lengths_name
from rebatch.signature.interface import Interface
from rebatch.signature.rows import batch_shape, find_axis, split


class ShapeMismatch(Exception):
    def __init__(self, output: str, what: str) -> None:
        super().__init__(what)
        self.output = output


class Unbatcher:
    """Finds each output's batch axis in the first batch of several rows. It may not change."""

    def __init__(
        self, original: Interface, batched: Interface, input_axes: Mapping[str, Axis], one_row: bool
    ) -> None:
        """With `one_row` both models return a single row, so nothing is split."""
        self._declared, self._declared_for_row = batched.outputs, original.outputs
        added = batched.outputs.keys() - original.outputs.keys()
        self.padded = {name for name in original.outputs if lengths_name(name) in added}
        self.axes: dict[str, Axis] = dict.fromkeys(original.outputs if one_row else (), "shared")
        self._merges_inputs = any(
            isinstance(axis, int) and isinstance(size := shape[axis], int) and size > 1
            for name, axis in input_axes.items()
            if (shape := original.inputs[name].shape)
        )

    def rows(
        self, whole: Row, expected: Sequence[Row | None], uncropped: Container[str] = ()
    ) -> list[Row]:
        """The padded outputs in `uncropped` keep their padding, and may have any lengths."""
        sample = next(result for result in expected if result is not None)
        columns = {}
        for name, reference in sample.items():
            if whole[name].dtype != reference.dtype:
                raise ShapeMismatch(name, f"is {whole[name].dtype}, not {reference.dtype}")
            references = [None if result is None else result[name] for result in expected]
            if name in self.padded:
                columns[name] = self._cropped(name, whole, references, name not in uncropped)
            else:
                columns[name] = self._split(name, whole[name], references)
        return [{name: column[k] for name, column in columns.items()} for k in range(len(expected))]

    def _split(self, name: str, whole: Array, references: Sequence[Array | None]) -> list[Array]:
        count = len(references)
        shapes = sorted({reference.shape for reference in references if reference is not None})
        if len(shapes) > 1:
            raise ShapeMismatch(
                name,
                f"is ragged: the original gives {list(shapes[0])} for one row and "
                f"{list(shapes[1])} for another (a conversion pads it with --pad-ragged)",
            )
        if (axis := self.axes.get(name)) is None:
            axis = self._find_axis(shapes[0], whole.shape, count)
        if axis is None or whole.shape != batch_shape(shapes[0], axis, count):
            raise ShapeMismatch(
                name,
                f"has the shape {list(whole.shape)}, which is not a batch of {count} rows of "
                f"{list(shapes[0])}",
            )
        if count > 1:
            self.axes[name] = axis
        if self._contradicts_declaration(name, whole.shape, shapes[0], axis):
            raise ShapeMismatch(
                name,
                f"has the shape {list(whole.shape)}, but the file declares "
                f"{self._declared[name].shape}",
            )
        return split(whole, axis, count)

    def _contradicts_declaration(
        self, name: str, whole: tuple[int, ...], row: tuple[int, ...], axis: Axis
    ) -> bool:
        """A wrong rank is excused if the original declares a wrong one too."""
        declared, for_row = self._declared[name].shape, self._declared_for_row[name].shape
        if not declared or axis == "shared":
            return False
        if len(declared) != len(whole):
            return for_row is not None and len(for_row) == len(row)
        position = 0 if axis == "new" else axis
        return isinstance(declared[position], int) and declared[position] != whole[position]

    def _find_axis(self, row: tuple[int, ...], whole: tuple[int, ...], count: int) -> Axis | None:
        """The batch axis that explains a result's shape, or None.

        A Reshape with the constant target [1, -1] gives [1, B*N]: the right values, but not a
        batch. Such a shape is accepted only if an input merges the batch with another size too.
        """
        axis = find_axis(row, whole, count)
        flattened = isinstance(axis, int) and row[axis] != 1 and 1 in row[:axis]
        return None if flattened and not self._merges_inputs else axis

    def _cropped(
        self, name: str, whole: Row, references: Sequence[Array | None], crop: bool
    ) -> list[Array]:
        """A padded row is the original's result followed by zeros, and its lengths must agree."""
        declared = self._declared[name].shape or []
        padded, lengths = whole[name], whole[lengths_name(name)]
        rank = max(reference.ndim for reference in references if reference is not None)
        # A reference may have lost axes to a Squeeze, so its rank alone does not tell.
        axis: Axis = declared.index(BATCH) if BATCH in declared else "new"
        if padded.ndim > rank and axis == 0:
            axis = "new"
        self.axes |= {name: axis, lengths_name(name): "new"}
        count = len(references)
        if padded.shape[0 if axis == "new" else axis] != count or len(lengths) != count:
            raise ShapeMismatch(
                name, f"has the shape {list(padded.shape)}, which is not a batch of {count} rows"
            )
        rows = zip(split(padded, axis, count), lengths, references, strict=True)
        return [
            _without_padding(name, row, length, wanted) if crop and wanted is not None else row
            for row, length, wanted in rows
        ]


def _without_padding(name: str, row: Array, length: Array, reference: Array) -> Array:
    sizes = np.ravel(length).tolist()
    shape = _unsqueezed(reference.shape, sizes, row.ndim)
    if not _lengths_match(sizes, shape, row.shape):
        what = f"says {length} for a row of the shape {list(reference.shape)}"
        raise ShapeMismatch(lengths_name(name), what)
    inside = tuple(map(slice, shape))
    if np.count_nonzero(row) != np.count_nonzero(row[inside]):
        raise ShapeMismatch(name, "is padded with values other than zero")
    return row[inside].reshape(reference.shape)


def _unsqueezed(shape: tuple[int, ...], lengths: list[int], rank: int) -> tuple[int, ...]:
    """A row's shape, with the axes of length 1 that a Squeeze without axes has taken from it.

    The rank of such an output is not proven, so its lengths list every axis.
    """
    is_squeezed = len(shape) < rank == len(lengths)
    if is_squeezed and [n for n in lengths if n != 1] == [n for n in shape if n != 1]:
        return tuple(lengths)
    return shape


def _lengths_match(lengths: list[int], shape: tuple[int, ...], padded: tuple[int, ...]) -> bool:
    """Whether putting `lengths` in place of some of the padded sizes gives the true shape."""
    if len(shape) != len(padded) or any(a > b for a, b in zip(shape, padded, strict=True)):
        return False
    return any(
        [shape[k] for k in axes] == lengths
        and all(shape[k] == padded[k] for k in range(len(shape)) if k not in axes)
        for axes in itertools.combinations(range(len(shape)), len(lengths))
    )
