"""What a declared shape says about the batch axis, and the names that rebatch gives to it."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping

import onnx_ir as ir

from rebatch.errors import UsageError
from rebatch.graph.shapes import Dims, Shape, Size
from rebatch.results import AxisChoice
from rebatch.settings import Axis

BATCH = "batch"
# A chain renames the `N` of its second model to `size2_N`.
_BATCH_NAME = re.compile(r"batch|^(size\d+_)*(n|b|bs|bsz|nb|num_?envs?|n_?envs?)$", re.I)
_OTHER_NAME = re.compile(
    r"seq|time|len|frame|sample|token|step|past|height|width|channel|feat|^[tlshwc]$", re.I
)
# An exporter makes these from the tensor's own name, so their words say nothing about the axis.
_GENERATED = re.compile(r"(?<!^batch)_(dynamic_axes|dim)_?\d+$")


def is_batch_name(size: Size) -> bool:
    return bool(_BATCH_NAME.search(_words(size)))


def says_batch(size: Size) -> bool:
    """Whether a name leaves no doubt. One such as `N` is only a hint."""
    return BATCH in _words(size).lower()


def _words(size: Size) -> str:
    return size if isinstance(size, str) and not _GENERATED.search(size) else ""


def batch_candidates(shape: Shape, ruled_out: Container[int] = ()) -> list[int]:
    """The axes that could be the batch, the likelier ones first."""
    sizes = {k: size for k, size in enumerate(shape) if k not in ruled_out}
    named = [k for test in (says_batch, is_batch_name) for k in sizes if test(sizes[k])]
    units = [k for k, size in sizes.items() if size == 1]
    open_ = [k for k, size in sizes.items() if not isinstance(size, int)]
    open_ = [k for k in open_ if not _OTHER_NAME.search(_words(sizes[k]))]
    leading = [0] if 0 in open_ else []
    return named[:1] or [*leading, *units, *open_[len(leading) :]]


def given_axis(name: str, axis: Axis, shape: Shape | Dims | None) -> AxisChoice:
    """Check an axis that the user gave, and make it non-negative."""
    if isinstance(axis, str):
        return AxisChoice(axis=axis, reason="given", basis="given")
    if shape is None:
        raise UsageError(f"The rank of {name!r} is not known, so its axis can only be 'new'.")
    if not -len(shape) <= axis < len(shape):
        raise UsageError(
            f"Axis {axis} is out of range for {name!r}, which has the shape {list(shape)}. "
            "Give one of its axes, 'new' or 'shared'."
        )
    if isinstance(size := shape[axis], int) and size != 1:
        others = "".join(f"the axis {k}, or " for k in batch_candidates(list(shape)))
        raise UsageError(
            f"Axis {axis} of {name!r} has the size {size}, and a batch axis has the size 1 in a "
            f"row. Use {others}'new' to batch whole rows of the shape {list(shape)}."
        )
    return AxisChoice(axis=axis % len(shape), reason="given", basis="given")


def integer_axes(choices: Mapping[ir.Value, AxisChoice]) -> dict[ir.Value, int]:
    """The chosen axes that the original has already, which are neither new nor shared."""
    return {value: c.axis for value, c in choices.items() if isinstance(c.axis, int)}


def lengths_name(output: str) -> str:
    return f"{output}_lengths"


def row_shape(shape: Shape | None, axis: Axis | None) -> Shape | None:
    """The shape of one row, in which an open batch axis has the size 1."""
    if shape is None:
        return None
    return [1 if k == axis and not isinstance(size, int) else size for k, size in enumerate(shape)]
