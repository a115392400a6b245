"""Read a Parquet file, or a folder of them as one table."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from rebatch.datasets.pieces import INTEGER, Contents, between, naming, overlaps, rows_in_a_batch
from rebatch.errors import UsageError, quoted

SUFFIXES = (".parquet", ".parq", ".pq")


def find(folder: Path) -> Iterator[Path]:
    """The Parquet files below a folder. Hive gives them no suffix, so their start counts too."""
    with naming(folder):
        for path in folder.iterdir():
            if path.name.startswith((".", "_")):
                continue
            if path.is_dir():
                yield from find(path)
            elif path.suffix.lower() in SUFFIXES:
                yield path
            else:
                with naming(path), path.open("rb") as file:
                    if file.read(4) == b"PAR1":
                        yield path


def _open(file: Path) -> pq.ParquetFile:
    # Without a buffer's size, pyarrow loads a whole row group before it decodes the first row.
    return pq.ParquetFile(pa.OSFile(os.fspath(file)), buffer_size=1 << 16, pre_buffer=False)


def _group_rows(reader: pq.ParquetFile) -> list[int]:
    return [reader.metadata.row_group(k).num_rows for k in range(reader.num_row_groups)]


def group_rows(file: Path) -> list[int]:
    with naming(file):
        return _group_rows(_open(file))


def _partitions(root: Path, file: Path) -> dict[str, str | None]:
    """The values that folders named `key=value` give to all rows below them."""
    folders = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def describe(root: Path, files: list[Path]) -> Contents:
    counts, longest = [], 0
    types: dict[Path, dict[str, pa.DataType]] = {}
    for file in files:
        with naming(file):
            reader = _open(file)
            schema, groups = reader.schema_arrow, _group_rows(reader)
            if len(set(schema.names)) < len(schema):
                raise ValueError(f"two of its columns have the same name: {schema.names}")
        counts.append(sum(groups))
        longest = max([longest, *groups])
        if counts[-1]:
            types[file] = {field.name: _plain(field.type) for field in schema}
    texts = set()  # the partition keys with a value that is no integer
    for file, columns in types.items():
        for key, value in _partitions(root, file).items():
            columns.setdefault(key, pa.null() if value is None else pa.int64())
            if value is not None and not re.fullmatch(INTEGER, value):
                texts.add(key)
    for columns in types.values():
        columns |= {key: pa.string() for key in texts if key in columns}
    return Contents(_unified(types), counts, longest)


def _plain(kind: pa.DataType) -> pa.DataType:
    """Each file and row group has a dictionary of its own, so only the values are kept."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _loose(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.list_(_loose(kind.value_type))
    return pa.string() if pa.types.is_string_view(kind) else kind


def _unified(types: dict[Path, dict[str, pa.DataType]]) -> pa.Schema:
    # pandas stores an index without a name only for the files in which it is not 0, 1, 2...
    names = {name: file for file, columns in types.items() for name in columns}
    fields = []
    for name, holder in names.items():
        if lacking := [file for file, columns in types.items() if name not in columns]:
            if name.startswith("__index_level_"):
                continue
            raise UsageError(
                f"{lacking[0]} lacks the column {name!r}, which {holder} has. Its columns are "
                f"{quoted(types[lacking[0]])}. All files of a data set need the same columns."
            )
        kind = pa.null()
        for file, columns in types.items():
            if kind == pa.null():
                kind = columns[name]
            elif columns[name] not in (kind, pa.null()):
                both = [pa.schema({name: _loose(one)}) for one in (kind, columns[name])]
                try:
                    kind = pa.unify_schemas(both, promote_options="permissive").types[0]
                except pa.ArrowException as error:
                    raise UsageError(
                        f"{file} holds {columns[name]} in the column {name!r}, but the files "
                        f"before it hold {kind}. Store the column in one type."
                    ) from error
        fields.append((name, kind))
    return pa.schema(fields)


def _row_bytes(reader: pq.ParquetFile, number: int) -> float:
    """About how large a row of a group is once it is decoded."""
    group = reader.metadata.row_group(number)
    chunks = [group.column(k) for k in range(group.num_columns)]
    size = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in chunks) / group.num_rows
    # A long text that repeats is stored once, so the footer does not tell its size.
    if texts := [c.path_in_schema for c in chunks if "BYTE_ARRAY" in c.physical_type]:
        first = next(reader.iter_batches(16, [number], texts, use_threads=False))
        size += first.nbytes / len(first)
    return size


def read(
    root: Path, file: Path, schema: pa.Schema, start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    reader, shared = _open(file), _partitions(root, file)
    for number, first, last in overlaps(_group_rows(reader), start, stop):
        size = min(last, rows_in_a_batch(_row_bytes(reader, number)))
        for batch in between(reader.iter_batches(size, [number], use_threads=False), first, last):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for key in shared.keys() - columns.keys():
                columns[key] = pa.repeat(shared[key], len(batch))
            # This casts the columns whose type differs, and fails if a value would change.
            yield pa.RecordBatch.from_arrays([columns[key] for key in schema.names], schema=schema)
