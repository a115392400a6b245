"""What the readers of all formats have in common."""

from __future__ import annotations

import contextlib
import csv
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa

from rebatch.errors import RebatchError, SurroundingsError, UsageError, is_fault_of_machine

T = TypeVar("T")

BATCH_BYTES = 4 << 20
# Only such text loses nothing as an integer, unlike "007" or an id of 20 digits.
INTEGER = "0|-?[1-9][0-9]{0,17}"
_UNREADABLE = (OSError, EOFError, ValueError, csv.Error, zipfile.BadZipFile, zlib.error)


class Contents(NamedTuple):
    schema: pa.Schema
    counts: list[int]  # the number of rows in each file
    block_rows: int  # the longest run of rows that can only be decoded from its start


@contextlib.contextmanager
def naming(file: Path) -> Iterator[None]:
    """Turn a failure to read into an error that names the file."""
    try:
        yield
    except RebatchError:
        raise
    except (*_UNREADABLE, pa.ArrowException) as error:
        machine = is_fault_of_machine(error) and not isinstance(error, PermissionError)
        kind = SurroundingsError if machine else UsageError
        raise kind(f"Cannot read {file}: {str(error).strip().rstrip('.')}.") from error


def rows_in_a_batch(row_bytes: float) -> int:
    return max(1, int(BATCH_BYTES / max(row_bytes, 8)))


def gathered(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Runs of items, each of which ends once their sizes add up to `limit`."""
    held, size = [], 0
    for item in items:
        held.append(item)
        if (size := size + size_of(item)) >= limit:
            yield held
            held, size = [], 0
    if held:
        yield held


def overlaps(counts: Iterable[int], start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For blocks of so many rows, yield the number of each that a range touches, and its part."""
    for number, count in enumerate(counts):
        if max(start, 0) < min(stop, count):
            yield number, max(start, 0), min(stop, count)
        start, stop = start - count, stop - count


def between(batches: Iterable[pa.RecordBatch], start: int, stop: int) -> Iterator[pa.RecordBatch]:
    """A range of rows from batches that begin at row 0."""
    for batch in batches:
        if start < len(batch):
            yield batch[max(start, 0) : stop]
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return
