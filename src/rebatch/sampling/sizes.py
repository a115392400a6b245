"""Sizes to try for the dimensions that a model leaves open."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from rebatch.engine.axes import Declared

Shapes = dict[str, tuple[int, ...]]

# Token counts, image sides and audio windows, the cheap ones first.
_LENGTHS = (12, 32, 5, 64, 128, 224, 256, 288, 512, 576, 640, 1024, 4096, 16000, 3, 2, 1)


def candidates(declared: Mapping[str, Declared]) -> Iterator[Shapes]:
    seen: list[Shapes] = []
    for length in _LENGTHS:
        for tokens, channels in ((length, 3), (1, 3), (length, 1)):
            shapes = {
                name: tuple(
                    _size(size, k, shape, length, tokens, channels, declared)
                    for k, size in enumerate(shape)
                )
                for name, shape in declared.items()
            }
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _size(
    size: int | str | None,
    axis: int,
    shape: Declared,
    length: int,
    tokens: int,
    channels: int,
    declared: Mapping[str, Declared],
) -> int:
    if isinstance(size, int):
        return size
    name = (size or "").lower()
    has_cache = any("past" in str(s).lower() for other in declared.values() for s in other)
    if "+" in name:  # such as `past_sequence_length + 1`
        terms = [int(t) if t.strip().isdigit() else t.strip() for t in name.split("+")]
        return sum(_size(term, axis, shape, length, tokens, channels, declared) for term in terms)
    if "batch" in name:
        return 1
    if re.search("channel", name) or (not name and axis == 1 and len(shape) == 4):
        return channels
    if has_cache and "past" not in name:
        return tokens + length * ("total" in name)
    return length
