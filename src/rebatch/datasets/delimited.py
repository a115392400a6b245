"""Read CSV files, also as spreadsheets save them.

Python's parser splits the lines, because pyarrow's takes all that follows an unclosed quote for
one cell, and so loses rows without a word.
"""

from __future__ import annotations

import csv
import gzip
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rebatch.datasets.pieces import BATCH_BYTES, INTEGER, Contents, between, gathered
from rebatch.errors import quoted

# Only such text loses nothing as a float.
_FLOAT = r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,2})?"
# With a point or a comma filled in: a fraction, and what may as well be a number of thousands.
_FRACTION = "[-+]?[0-9]*[{}][0-9]+([eE][-+]?[0-9]+)?"
_THOUSANDS = "[-+]?[1-9][0-9]{{0,2}}[{}][0-9]{{3}}"
_GROUPED_BY_POINTS = r"[-+]?[0-9]{1,3}(\.[0-9]{3})+(\.[0-9]{3}|,[0-9]+)"
_SAVE_AS_UTF8 = 'its text is not UTF-8. Save it as "CSV UTF-8"'


def _lines(file: Path) -> Iterator[tuple[str, int, list[str]]]:
    """The separator, the number and the cells of each line, from the header on."""
    csv.field_size_limit(2**31 - 1)
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    with opener(file, "rt", encoding="utf-8-sig", newline="") as text:
        number = 1
        try:
            head = list(itertools.islice(text, 20))
            if any("\0" in line for line in head[:1]):
                raise ValueError(_SAVE_AS_UTF8)
            if stated := re.fullmatch(r'"?sep=(.)"?[,;\s]*', "".join(head[:1])):
                head[0] = "\n"
            separator = stated[1] if stated else max("\t;,", key=lambda one: _fit(head, one))
            lines = csv.reader(itertools.chain(head, text), delimiter=separator, strict=True)
            for cells in lines:
                yield separator, number, cells
                number = lines.line_num + 1
        except UnicodeDecodeError as error:
            raise ValueError(_SAVE_AS_UTF8) from error
        except csv.Error as error:
            raise ValueError(f"a quote in line {number} is not closed at its cell's end") from error


def _fit(head: list[str], separator: str) -> tuple[bool, bool]:
    """Whether a separator splits the header, and whether it splits the next line alike.

    If none splits the header, the comma wins.
    """
    widths = [len(cells) for cells in csv.reader(head, delimiter=separator) if any(cells)][:2]
    splits = bool(widths) and widths[0] > 1
    return splits, widths[0] == widths[-1] if splits else separator == ","


def _names(header: list[str]) -> list[str]:
    names = [cell.strip() for cell in header]
    while names and not names[-1]:
        names.pop()
    if any(re.fullmatch(_FRACTION.format(".,"), name) for name in names) or (
        names and all(re.fullmatch(_FLOAT, name) for name in names)
    ):
        raise ValueError("its first line holds numbers. Add a header that names the columns")
    names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
    if len(set(names)) < len(names):
        twice = {name: None for name in names if names.count(name) > 1}
        raise ValueError(f"its header has {quoted(twice)} twice. Give each column its own name")
    return names


def _texts(file: Path) -> tuple[str, list[str], Iterator[pa.RecordBatch]]:
    """The separator, the names of the columns, and the rows as text."""
    lines = _lines(file)
    separator, _, header = next((line for line in lines if "".join(line[2]).strip()), (",", 0, []))
    width = len(names := _names(header))

    def rows() -> Iterator[list[str]]:
        empty = 0
        for _, number, cells in lines:
            if not any(map(str.strip, cells)):
                # Empty rows count only if a full one follows, and a blank line is no row of cells.
                empty += len(cells) > 1 or width == 1
                continue
            if not width <= len(cells) <= len(header) or "".join(cells[width:]).strip():
                raise ValueError(
                    f"line {number} has {len(cells)} cells, but the header names {width}. Remove "
                    f"any title above the header, put quotes around a cell that holds "
                    f"{separator!r}, or state another separator in a first line such as 'sep=;'"
                )
            yield from itertools.repeat([""] * width, empty)
            empty = 0
            yield cells

    def batch(held: list[list[str]]) -> pa.RecordBatch:
        columns = itertools.islice(zip(*held, strict=False), width)
        return pa.record_batch([pa.array(column, pa.string()) for column in columns], names)

    # A Python string takes about 64 bytes besides its text.
    runs = gathered(rows(), lambda cells: len("".join(cells)) + 64 * width, 4 * BATCH_BYTES)
    return separator, names, map(batch, runs)


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _filled(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(cells, ""), None, cells)


class _Seen:
    """What the cells of a column have looked like so far."""

    def __init__(self) -> None:
        self.filled = False  # whether any cell holds something
        self.grouped = False  # whether any has points between its thousands
        self.integers = self.floats = True  # whether all are such numbers
        self.decimal: set[str] = set()  # the marks that were clearly decimal ones
        self.unclear: dict[str, str] = {}  # by mark, a cell in which it may separate thousands

    def add(self, cells: pa.Array) -> None:
        cells = _filled(cells).drop_null()
        self.filled |= len(cells) > 0
        self.integers = self.integers and not _matches(cells, INTEGER).false_count
        if self.integers:
            self.floats &= not _matches(cells, "-?[0-9]{1,15}").false_count
            return
        self.floats = self.floats and not _matches(cells, _FLOAT.replace(r"\.", "[.,]")).false_count
        if not self.floats:
            self.grouped |= _matches(cells, _GROUPED_BY_POINTS).true_count > 0
        for mark in ".,":
            if mark not in self.decimal or mark not in self.unclear:
                fractions = cells.filter(_matches(cells, _FRACTION.format(mark)))
                unclear = fractions.filter(_matches(fractions, _THOUSANDS.format(mark)))
                if len(unclear) < len(fractions):
                    self.decimal.add(mark)
                if len(unclear):
                    self.unclear.setdefault(mark, unclear[0].as_py())


def describe(root: Path, files: list[Path]) -> Contents:
    separator, names, batches = _texts(files[0])
    seen, count = {name: _Seen() for name in names}, 0
    for batch in batches:
        count += len(batch)
        for column, cells in zip(seen.values(), batch.columns, strict=True):
            column.add(cells)
    # A column that does not show which mark is the decimal one follows the rest of the file.
    in_file = {mark for column in seen.values() for mark in column.decimal}
    fields = []
    for name, column in seen.items():
        marks = column.decimal or in_file or set(".," if separator == ";" else ".")
        if "." in column.unclear and ("," in marks or column.grouped):
            raise ValueError(
                f"{column.unclear['.']!r} in the column {name!r} may be a fraction or a number of "
                "thousands. Save the file without thousands separators and with one decimal mark"
            )
        # Between commas, a quoted "1,2" is as likely a list as a number.
        commas = marks == {","} and separator != ","
        may_be_lists = not commas and "," in {*column.decimal, *column.unclear}
        kind = pa.string()
        if column.filled and column.integers:
            kind = pa.int64()
        elif column.filled and column.floats and not may_be_lists:
            kind = pa.float64()
        fields.append(pa.field(name, kind, metadata={"decimal": ","} if commas else None))
    return Contents(pa.schema(fields), [count], count)


def _typed(cells: pa.Array, field: pa.Field) -> pa.Array:
    if field.metadata and field.type != pa.int64():
        numbers = _matches(cells, rf"\s*{_FRACTION.format(',')}\s*")
        cells = pc.if_else(numbers, pc.replace_substring(cells, ",", "."), cells)
    return cells if field.type == pa.string() else _filled(cells).cast(field.type)


def read(
    root: Path, file: Path, schema: pa.Schema, start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    for batch in between(_texts(file)[2], start, stop):
        yield pa.record_batch(list(map(_typed, batch.columns, schema)), schema.names)
