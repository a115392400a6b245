"""Batch axes that the declared shapes suggest, but do not prove.

An axis of size 1 can always be the batch. An open axis, even one called `N`, may as well count the
tokens or points of one row. Only a name that contains "batch" settles it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from rebatch.graph.shapes import Shape, Size
from rebatch.settings import Axis
from rebatch.signature.axes import batch_candidates, says_batch

Shapes = Mapping[str, Shape]  # of the inputs that are not shared
InputAxes = dict[str, int]  # one axis of each of several inputs


def is_doubtful(size: Size) -> bool:
    return not isinstance(size, int) and not says_batch(size)


def may_be_in_doubt(shape: Shape) -> bool:
    """Whether any axis that could be chosen as this input's batch is doubtful."""
    return any(is_doubtful(shape[axis]) for axis in batch_candidates(shape))


def open_axes(shapes: Shapes, axes: Mapping[str, Axis]) -> InputAxes:
    """Those of the batch axes that the original declares as open."""
    return {
        name: axis
        for name, shape in shapes.items()
        if isinstance(axis := axes[name], int) and not isinstance(shape[axis], int)
    }


def doubtful_groups(shapes: Shapes, axes: Mapping[str, Axis]) -> list[InputAxes]:
    """The doubtful batch axes. Axes of one name form a group, and any other is a group alone."""
    groups: dict[object, InputAxes] = {}
    for name, axis in open_axes(shapes, axes).items():
        if is_doubtful(size := shapes[name][axis]):
            groups.setdefault(size if _is_named(size) else (name, axis), {})[name] = axis
    return list(groups.values())


def namesakes(shapes: Shapes, group: InputAxes) -> list[tuple[str, int]]:
    """Every input and axis that has the name of an axis in `group`."""
    names = {size for name, axis in group.items() if _is_named(size := shapes[name][axis])}
    return [
        (name, axis)
        for name, shape in shapes.items()
        for axis, size in enumerate(shape)
        if size in names
    ]


def unit_axes(shapes: Shapes, names: Collection[str]) -> set[int]:
    """The positions at which all of these inputs have the size 1."""
    return set.intersection(
        *({axis for axis, size in enumerate(shapes[name]) if size == 1} for name in names)
    )


def has_rival_in_front(shapes: Shapes, group: InputAxes) -> bool:
    """Whether the axes are doubtful, and each of these inputs could have its batch before them."""
    return all(
        is_doubtful(shapes[name][axis]) and batch_candidates(shapes[name][:axis])
        for name, axis in group.items()
    )


def _is_named(size: Size) -> bool:
    """Some exporters write a question mark for every open size."""
    return isinstance(size, str) and size != "?"
