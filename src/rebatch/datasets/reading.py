"""Open a data set, and read any range of its rows in bounded memory."""

from __future__ import annotations

import base64
import bisect
import hashlib
import importlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from rebatch.datasets import parquet
from rebatch.datasets.pieces import BATCH_BYTES, gathered, naming, overlaps
from rebatch.errors import UsageError, require_utf8
from rebatch.files import atomic
from rebatch.files.listing import natural

# Each module has `describe` and `read`, and is imported only by a job that needs it.
_FORMATS = {
    "parquet": parquet.SUFFIXES,
    "arrays": (".npy", ".npz"),
    "delimited": (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
}
_SAMPLED_PLACES = 16
_SAMPLE_BYTES = 8 * BATCH_BYTES
# A shard may decode this many times its own rows before a copy is worth its time and space.
_SHARDS_IN_A_BLOCK = 4


def _reader(name: str) -> ModuleType:
    return importlib.import_module(f"rebatch.datasets.{name}")


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    columns = zip(*(batch.columns for batch in batches), strict=True)
    return pa.record_batch(list(map(pa.concat_arrays, columns)), schema=batches[0].schema)


class DataSet(BaseModel):
    """Where the rows are. It holds none of them, so it can be handed to a job as JSON."""

    path: Path
    files: list[Path]
    rows: int
    format: str
    counts: list[int]  # the number of rows in each file that is read
    block_rows: int  # the longest run of rows that can only be decoded from its start
    encoded_schema: str
    copied_to: Path | None = None  # a Parquet file with the same rows, read in place of `files`

    def schema(self) -> pa.Schema:  # type: ignore[override]
        return pa.schema([field.remove_metadata() for field in self._annotated_schema()])

    def _annotated_schema(self) -> pa.Schema:
        """The schema, with the notes that the format's `describe` left for its `read`."""
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.encoded_schema)))

    def _sources(self) -> list[Path]:
        return [self.copied_to] if self.copied_to else self.files

    def read(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """Exactly these rows, in batches of a few megabytes."""
        schema = self.schema() if self.copied_to else self._annotated_schema()
        for number, first, last in overlaps(self.counts, start, stop):
            with naming(file := self._sources()[number]):
                for batch in _reader(self.format).read(self.path, file, schema, first, last):
                    first += len(batch)
                    yield batch
                if first != last:
                    raise ValueError("it has fewer rows than when it was first opened")

    def _boundaries(self) -> list[int]:
        """The rows at which files and row groups start, and the end."""
        counts = self.counts
        if self.format == "parquet":
            counts = [rows for file in self._sources() for rows in parquet.group_rows(file)]
        return sorted({0, *itertools.accumulate(counts)})

    def sample(self, count: int, seed: int) -> pa.RecordBatch:
        """At most `count` rows, in order, from the first megabytes at places all over the data."""
        random = np.random.default_rng(seed)
        starts = self._boundaries()[:-1] if self.block_rows > 1 else range(self.rows)
        places = min(_SAMPLED_PLACES, count, len(starts))
        edges = [starts[len(starts) * k // places] for k in range(places)] + [self.rows]
        picked: list[pa.RecordBatch] = []
        for k, (start, stop) in enumerate(itertools.pairwise(edges)):
            batches, limit = self.read(start, stop), math.ceil(_SAMPLE_BYTES / places)
            held = next(gathered(batches, lambda batch: batch.nbytes, limit))
            rows, size = _joined(held), sum(batch.nbytes for batch in held)
            quota = count * stop // self.rows - sum(map(len, picked))
            quota = max(1, min(quota, count - sum(map(len, picked)) - (places - k - 1)))
            fitting = max(1, len(rows) * _SAMPLE_BYTES // max(size * places, 1))
            chosen = random.choice(len(rows), min(quota, fitting, len(rows)), replace=False)
            # Joining slices copies them, so the rest is freed.
            picked.append(_joined([rows.slice(row, 1) for row in sorted(chosen)]))
        return _joined(picked)

    def cuts(self, shard_rows: int, exact: bool) -> list[int]:
        """The first row of each shard, and the end.

        Unless `exact`, a cut moves by up to a third of a shard to where reading starts for free.
        """
        boundaries, cuts = [self.rows] if exact else self._boundaries(), [0]
        while cuts[-1] < self.rows:
            cut = min(cuts[-1] + shard_rows, self.rows)
            place = bisect.bisect_left(boundaries, cut)
            around = boundaries[max(place - 1, 0) : place + 1]
            distance, nearest = min((abs(row - cut), row) for row in around)
            cuts.append(nearest if not exact and 3 * distance <= shard_rows else cut)
        return cuts


def open_data(path: Path) -> DataSet:
    path = path.absolute()
    with naming(path):
        if not path.exists():
            raise UsageError(f"The data set {path} does not exist.")
        if path.is_dir():
            name, files = "parquet", sorted(parquet.find(path), key=lambda f: (natural(f), f))
        else:
            known = (name for name, ends in _FORMATS.items() if path.name.lower().endswith(ends))
            name, files = next(known, ""), [path]
        if not name or not files:
            raise UsageError(
                f"{path} is not a data set that rebatch reads. Give a folder with Parquet files, "
                "or a file that ends in .parquet, .npy, .npz, .csv, .tsv or .csv.gz."
            )
        require_utf8(files)
        schema, counts, block_rows = _reader(name).describe(path, files)
    if not sum(counts):
        raise UsageError(f"The data set {path} has no rows.")
    return DataSet(
        path=path,
        files=files,
        rows=sum(counts),
        format=name,
        counts=counts,
        block_rows=block_rows,
        encoded_schema=base64.b64encode(schema.serialize()).decode(),
    )


def seekable(data: DataSet, shard_rows: int, folder: Path) -> DataSet:
    """The same rows, read from a copy in `folder` if a shard would decode far more than its own."""
    if data.block_rows <= _SHARDS_IN_A_BLOCK * shard_rows:
        return data
    # The name keeps a copy of other data, or of an earlier state of these files, from being used.
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in data.files]
    key = hashlib.sha256(f"{data.model_dump_json()}{stamps}{shard_rows}".encode()).hexdigest()
    copy = folder.absolute() / f"_rows-{key[:16]}.parquet"
    if not copy.exists():
        with atomic.staging(copy) as staged:
            with pq.ParquetWriter(staged, data.schema(), use_dictionary=False) as writer:
                for batch in data.read(0, data.rows):
                    writer.write_batch(batch, row_group_size=shard_rows)
            atomic.move(staged, copy)
    changes = {"format": "parquet", "counts": [data.rows], "block_rows": shard_rows}
    return data.model_copy(update=changes | {"copied_to": copy})
