"""The shape of a tensor, with the names of its open sizes or without them."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from rebatch.graph.queries import is_tensor

Size = int | str | None  # fixed, open under a name, or open without a name
Shape = list[Size]
Dims = tuple[int | None, ...]  # a shape without the names, for arithmetic on its fixed sizes
ValueShapes = Mapping[ir.Value, Shape | None]


def declared_shape(value: ir.Value) -> Shape | None:
    """A value's shape, or for a sequence that of its items. Some exporters write -1 for open."""
    if value.shape is None:
        return None
    return [(d if d >= 0 else None) if isinstance(d, int) else d.value for d in value.shape]


def shape_of(value: ir.Value | None) -> Shape | None:
    """A tensor's shape. It is None if the rank is unknown or the value is not a tensor."""
    return None if value is None or not is_tensor(value) else declared_shape(value)


def without_names(shape: Shape) -> Dims:
    return tuple(size if isinstance(size, int) else None for size in shape)


def dims_of(value: ir.Value | None) -> Dims | None:
    shape = shape_of(value)
    return None if shape is None else without_names(shape)


def rank_of(value: ir.Value | None) -> int:
    """A tensor's rank, or 0 if that is not known."""
    return len(shape_of(value) or ())


def fully_fixed(dims: Dims | None) -> tuple[int, ...] | None:
    """The sizes, if every one of them is fixed."""
    return None if dims is None or None in dims else tuple(size or 0 for size in dims)


def fixed_shape_of(value: ir.Value | None) -> tuple[int, ...] | None:
    return fully_fixed(dims_of(value))


def compatible(first: Dims, second: Dims) -> bool:
    """Whether two shapes can be equal."""
    return len(first) == len(second) and all(
        a == b or None in (a, b) for a, b in zip(first, second, strict=True)
    )
