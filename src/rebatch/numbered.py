"""Shorten lists of names that differ only in a number, such as those of a model's layers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

_NUMBER = re.compile(r"[0-9]{1,18}")
_FEWEST = 4  # fewer are easier to read in full

Row = tuple[str, ...]


def fold(texts: Iterable[str]) -> list[str]:
    """Join the texts that differ only in one number, as in `present.{0-29}.key`."""
    return [text for (text,) in fold_rows((text,) for text in texts)]


def fold_rows(rows: Iterable[Sequence[object]]) -> list[Row]:
    """Like `fold`, for the rows of a table. The number may recur, and nothing else is lost."""
    distinct = dict.fromkeys(tuple(map(str, row)) for row in rows)
    alike: dict[object, list[Row]] = {}
    for row in distinct:
        alike.setdefault(tuple(tuple(_NUMBER.split(cell)) for cell in row), []).append(row)
    joined = dict(pair for group in alike.values() for pair in _joined(group))
    return list(dict.fromkeys(joined.get(row, row) for row in distinct))


def _joined(rows: Sequence[Row]) -> Iterator[tuple[Row, Row]]:
    """Of rows with the same text around their numbers, each with the row that replaces it."""
    if len(rows) < _FEWEST:
        return
    numbers = [[number for cell in row for number in _NUMBER.findall(cell)] for row in rows]
    columns = list(zip(*numbers, strict=True))
    counter = max(columns, key=lambda column: len(set(column)))
    counts = [column == counter for column in columns]
    groups: dict[tuple[str | None, ...], dict[Row, str]] = {}
    for row, own, count in zip(rows, numbers, counter, strict=True):
        others = tuple(None if is_count else n for n, is_count in zip(own, counts, strict=True))
        groups.setdefault(others, {})[row] = count
    for others, group in groups.items():
        if len(group) >= _FEWEST:
            span = f"{{{ranges(sorted(group.values(), key=int))}}}"
            folded = _renumbered(rows[0], (number or span for number in others))
            yield from ((row, folded) for row in group)


def _renumbered(row: Row, numbers: Iterator[str]) -> Row:
    return tuple(_NUMBER.sub(lambda _: next(numbers), cell) for cell in row)


def ranges(numbers: Sequence[int | str]) -> str:
    """Ascending numbers with their runs joined, as in `1-3, 8` or `100, 200, ..., 900`."""
    steps = [int(after) - int(before) for before, after in itertools.pairwise(numbers)]
    parts, start = [], 0
    while start < len(numbers):
        step = steps[start] if start < len(steps) else 0
        length = len(list(itertools.takewhile(step.__eq__, steps[start:])))
        if step == 1:
            parts.append(f"{numbers[start]}-{numbers[start + length]}")
        elif length >= _FEWEST:
            parts.append(f"{numbers[start]}, {numbers[start + 1]}, ..., {numbers[start + length]}")
        else:
            parts.append(str(numbers[start]))
            length = 0
        start += length + 1
    return ", ".join(parts)
