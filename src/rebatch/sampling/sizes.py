"""Choose sizes to try for the dimensions that a model leaves open."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from rebatch.graph.shapes import Shape, Size

# Common token counts, image sides and audio windows, roughly with the cheap ones first.
_LENGTHS = (12, 32, 5, 64, 128, 224, 256, 288, 512, 576, 640, 1024, 4096, 16000, 3, 2, 1)


def candidates(declared: Mapping[str, Shape]) -> Iterator[dict[str, tuple[int, ...]]]:
    """Yield fixed shapes for all inputs, in the order in which to try them."""
    seen: list[dict[str, tuple[int, ...]]] = []
    for length in _LENGTHS:
        if length == _LENGTHS[1] and (unequal := _unequal_sizes(declared, length)):
            yield unequal
        for tokens, channels in ((length, 3), (1, 3), (length, 1)):
            shapes = {
                name: tuple(
                    _choose_size(size, k, shape, length, tokens, channels, declared)
                    for k, size in enumerate(shape)
                )
                for name, shape in declared.items()
            }
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _unequal_sizes(declared: Mapping[str, Shape], length: int) -> dict[str, tuple[int, ...]] | None:
    """Give the open dimensions different sizes, so that a model which confuses two is caught."""
    factors: dict[str | int, int] = {}

    def size_of(size: Size, axis: int, shape: Shape) -> int:
        usual = _choose_size(size, axis, shape, length, length, 3, declared)
        if isinstance(size, int) or usual != length:
            return usual
        return length * factors.setdefault(size or axis, 1 + len(factors) % 3)

    shapes = {
        name: tuple(size_of(size, k, shape) for k, size in enumerate(shape))
        for name, shape in declared.items()
    }
    return shapes if len(factors) > 1 and not _has_cache(declared) else None


def _has_cache(declared: Mapping[str, Shape]) -> bool:
    """Whether the model takes a key-value cache, judging by the names of its dimensions."""
    return any("past" in str(size).lower() for shape in declared.values() for size in shape)


def _choose_size(
    size: Size,
    axis: int,
    shape: Shape,
    length: int,
    tokens: int,
    channels: int,
    declared: Mapping[str, Shape],
) -> int:
    """Pick a size for one dimension, guessing its role from its name and position."""
    if isinstance(size, int):
        return size
    name = (size or "").lower()
    if "+" in name:  # such as `past_sequence_length + 1`
        terms = [int(t) if t.strip().isdigit() else t.strip() for t in name.split("+")]
        return sum(
            _choose_size(term, axis, shape, length, tokens, channels, declared) for term in terms
        )
    if "batch" in name:
        return 1
    if re.search("channel", name) or (not name and axis == 1 and len(shape) == 4):
        return channels
    if _has_cache(declared) and "past" not in name:
        return tokens + length * ("total" in name)
    return length
