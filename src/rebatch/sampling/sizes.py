"""Choose sizes to try for the dimensions that a model leaves open."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from rebatch.graph.shapes import Shape, Size
from rebatch.runtime.arrays import Array

# Common token counts, image sides and audio windows, roughly with the cheap ones first.
_LENGTHS = (12, 32, 5, 64, 128, 224, 256, 288, 512, 576, 640, 1024, 4096, 16000, 3, 2, 1)
_SHORT = (1, 2, 3, 7)
# Long sizes, of which the first that the original accepts is used. A prime leaves a remainder in
# any chunk or stride. The others suit models that need a multiple or have a table of positions.
_LONG = (521, 512, 384, 256, 197, 128, 100, 77, 64, 48)
_MAX_VARIED_DIMENSIONS = 4

Shapes = dict[str, tuple[int, ...]]
Dimension = tuple[str, int]  # an input's name and one of its axes


def candidates(declared: Mapping[str, Shape]) -> Iterator[Shapes]:
    """Yield fixed shapes for all inputs, in the order in which to try them."""
    seen: list[Shapes] = []
    for length in _LENGTHS:
        if length == _LENGTHS[1] and (unequal := _unequal_sizes(declared, length)):
            yield unequal
        for tokens, channels in ((length, 3), (1, 3), (length, 1)):
            if (shapes := _by_roles(declared, length, tokens, channels)) not in seen:
                seen.append(shapes)
                yield shapes
    # Sizes with one name may have to differ, as when one counts frames and the other samples.
    for dimension, factor in itertools.product(_open_dimensions(declared)[:8], (2, 4, 3, 160, 256)):
        name, axis = dimension
        yield with_size(seen[0], [dimension], seen[0][name][axis] * factor)


def variations(
    declared: Mapping[str, Shape], usual: Shapes, rng: np.random.Generator
) -> Iterator[list[Shapes]]:
    """Yield lists of alternatives to the `usual` shapes. Of each, one that runs is to be checked.

    They are short, long and unequal sizes. A shared name does not make two sizes equal.
    """
    dimensions = _open_dimensions(declared)
    if not dimensions:
        return

    def some(items: list[list[Dimension]]) -> list[list[Dimension]]:
        return [items[k] for k in sorted(rng.permutation(len(items))[:_MAX_VARIED_DIMENSIONS])]

    for length in _SHORT:
        yield [_by_roles(declared, length, tokens, usual) for tokens in (length, 1)]
    yield [_by_roles(declared, n, tokens, usual) for n in _LONG for tokens in (n, 1)]
    named, singles = _named_and_single(declared)
    for group in [*some(named), *some(singles)] if len(dimensions) > 1 else ():
        now = usual[group[0][0]][group[0][1]]
        yield [with_size(usual, group, size) for size in (1, 2, 3, now // 2 or 1)]
        yield [with_size(usual, group, size) for size in (now + 5, now * 3, now * 2)]
        yield [with_size(usual, group, size) for size in (*_LONG, now * 4)]


def groups(declared: Mapping[str, Shape]) -> list[list[Dimension]]:
    """The open dimensions that may change together: each on its own, then those of one name."""
    named, singles = _named_and_single(declared)
    return [*singles, *named]


def _named_and_single(
    declared: Mapping[str, Shape],
) -> tuple[list[list[Dimension]], list[list[Dimension]]]:
    dimensions = _open_dimensions(declared)
    by_name: dict[str | int, list[Dimension]] = {}
    for name, axis in dimensions:
        by_name.setdefault(declared[name][axis] or axis, []).append((name, axis))
    named = list(by_name.values())
    return named, [[dimension] for dimension in dimensions if [dimension] not in named]


def _open_dimensions(declared: Mapping[str, Shape]) -> list[Dimension]:
    return [
        (name, axis)
        for name, shape in declared.items()
        for axis, size in enumerate(shape)
        if not isinstance(size, int) and "batch" not in (size or "").lower()
    ]


def with_size(shapes: Shapes, dimensions: list[Dimension], size: int) -> Shapes:
    return {
        name: tuple(size if (name, k) in dimensions else old for k, old in enumerate(shape))
        for name, shape in shapes.items()
    }


def can_fit(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether `fitted` can turn one shape into the other. An empty axis has nothing to repeat."""
    return len(old) == len(new) and not any(a == 0 < b for a, b in zip(old, new, strict=True))


def fitted(array: Array, shape: tuple[int, ...]) -> Array:
    """The array, cut or repeated along each axis to the given size."""
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _unequal_sizes(declared: Mapping[str, Shape], length: int) -> Shapes | None:
    """Give the open dimensions different sizes, so that a model which confuses two is caught."""
    shapes = _by_roles(declared, length, length, 3)
    factors: dict[str | int, int] = {}
    for name, shape in declared.items():
        for axis, size in enumerate(shape):
            if not isinstance(size, int) and shapes[name][axis] == length:
                factor = factors.setdefault(size or axis, 1 + len(factors) % 3)
                shapes = with_size(shapes, [(name, axis)], length * factor)
    return shapes if len(factors) > 1 and not _has_cache(declared) else None


def _has_cache(declared: Mapping[str, Shape]) -> bool:
    """Whether the model takes a key-value cache, judging by the names of its dimensions."""
    return any("past" in str(size).lower() for shape in declared.values() for size in shape)


def _by_roles(
    declared: Mapping[str, Shape], length: int, tokens: int, channels: int | Shapes
) -> Shapes:
    """Fix each open size by the role that its name and position suggest.

    `tokens` counts those after a cache. `channels` is a number, or the shapes to take it from.
    """
    has_cache = _has_cache(declared)

    def fixed(size: Size, name: str, axis: int) -> int:
        if isinstance(size, int):
            return size
        label = (size or "").lower()
        if "+" in label:  # such as `past_sequence_length + 1`
            terms = map(str.strip, label.split("+"))
            return sum(int(term) if term.isdigit() else fixed(term, name, axis) for term in terms)
        if "batch" in label:
            return 1
        if "channel" in label or (not label and axis == 1 and len(declared[name]) == 4):
            return channels if isinstance(channels, int) else channels[name][axis]
        if has_cache and "past" not in label:
            return length + tokens if "total" in label else tokens
        return length

    return {
        name: tuple(fixed(size, name, axis) for axis, size in enumerate(shape))
        for name, shape in declared.items()
    }
