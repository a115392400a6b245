"""Where the slots of a model that was traced at a batch above 1 lie in its inputs and outputs.

One call of such an original computes a *group* of rows, one in each slot.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rebatch.graph.shapes import Shape
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.rows import take_rows
from rebatch.settings import Axis
from rebatch.signature.axes import is_batch_name
from rebatch.signature.interface import Interface
from rebatch.signature.rows import split


@dataclass(frozen=True)
class Place:
    """The axis of a tensor that holds the slots.

    If the axis is `merged`, each slot has several positions on it: in one block, as in
    `[16 * T, F]`, or interleaved with those of the other slots, as in `[T * 16, F]`.
    """

    axis: int
    rank: int
    merged: Literal["blocks", "interleaved"] | None = None

    @property
    def batch_axis(self) -> Axis:
        """Where the batched model has its rows."""
        return "new" if self.merged else self.axis

    def row_shape(self, shape: Shape | None, slots: int) -> Shape:
        """One slot's part of a shape."""
        row: Shape = list(shape) if shape and len(shape) == self.rank else [None] * self.rank
        size = row[self.axis]
        row[self.axis] = 1 if not self.merged else size // slots if isinstance(size, int) else None
        return row

    def split(self, whole: Array, slots: int) -> list[Array]:
        if self.merged != "interleaved":
            return split(whole, self.axis, slots)
        return [take_rows(whole, self.axis, slice(slot, None, slots)) for slot in range(slots)]

    def join(self, parts: Sequence[Array]) -> Array:
        if self.merged != "interleaved":
            return np.concatenate(parts, self.axis)
        shape = list(parts[0].shape)
        shape[self.axis] *= len(parts)
        return np.stack(parts, self.axis + 1).reshape(shape)


@dataclass(frozen=True)
class Frozen:
    """The place of the slots in each input and output. All slots share a tensor that has None."""

    slots: int
    inputs: Mapping[str, Place | None]
    outputs: Mapping[str, Place | None]

    @property
    def places(self) -> dict[str, Place | None]:
        return {**self.outputs, **self.inputs}

    def group(self, rows: Sequence[Row]) -> Row:
        """The feed for one call of the original on `slots` rows."""
        return {
            name: place.join([row[name] for row in rows]) if place else rows[0][name]
            for name, place in self.inputs.items()
        }


def possible_places(shape: Sequence[object], slots: int) -> list[Place]:
    """Where a shape has room for the slots, the likelier places first."""
    sizes = {axis: size for axis, size in enumerate(shape) if isinstance(size, int)}
    multiples = [axis for axis, size in sizes.items() if size > slots and size % slots == 0]
    return [
        *(Place(axis, len(shape)) for axis, size in sizes.items() if size == slots),
        *(Place(axis, len(shape), "blocks") for axis in multiples),
        *(Place(axis, len(shape), "interleaved") for axis in multiples),
    ]


def frozen_sizes(original: Interface, given: Mapping[str, Axis]) -> dict[str, int]:
    """The inputs whose given batch axis has a fixed size above 1, with that size."""
    sizes = {}
    for name, spec in original.inputs.items():
        axis, shape = given.get(name), spec.shape or []
        if isinstance(axis, int) and -len(shape) <= axis < len(shape):
            sizes[name] = shape[axis]
    return {name: size for name, size in sizes.items() if isinstance(size, int) and size > 1}


def declared_frozen_axes(original: Interface, batched: Interface) -> dict[str, Axis]:
    """The inputs' axes if `batched` names a batch where the original has a fixed size above 1.

    For any other pair of files this is empty. A name such as `4*batch` counts whole calls of the
    original, and so is not such a batch.
    """
    axes: dict[str, Axis] = {}
    for name, spec in original.inputs.items():
        row, batch = spec.shape or [], batched.inputs[name].shape or []
        named = [k for k, s in enumerate(batch) if is_batch_name(s) and str(s).isidentifier()]
        opened = [k for k in named if len(batch) == len(row) and isinstance(row[k], int)]
        axes[name] = "new" if len(batch) > len(row) else opened[0] if opened else "shared"
    sizes = frozen_sizes(original, axes)
    is_frozen = sizes and all(name in sizes for name in axes if isinstance(axes[name], int))
    return axes if is_frozen else {}


def group_name(name: str | None) -> str:
    """What the tensor of all slots is called inside a model that takes single rows."""
    return f"{name}/group"
