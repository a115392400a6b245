"""Run the rows of a table, and make and write the table of their results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rebatch.datasets.output_cells import OutputCells, joined
from rebatch.datasets.pieces import gathered
from rebatch.errors import ModelError, RebatchError, UsageError
from rebatch.runner.mapping.batches import Column
from rebatch.runner.mapping.halving import is_fault_of_row
from rebatch.runner.mapping.mapper import WINDOW_ROWS
from rebatch.runner.mapping.rows import bytes_of
from rebatch.runner.runner import Runner
from rebatch.runtime.arrays import Array

if TYPE_CHECKING:
    from rebatch.datasets.columns import Feeds, Matching

PIECE_BYTES = 16 << 20  # a piece of the result, or a row group of its file, ends once it has these


class Scorer:
    def __init__(self, runner: Runner, matching: Matching) -> None:
        self._mapper, self._matching, model = runner.mapper, matching, runner.model
        if taken := {"row", "error"} & model.row_outputs.keys():
            raise UsageError(
                f"The model has an output named {min(taken)!r}, and the result needs that name for "
                "a column of its own. Rename the output."
            )
        outputs, squeezed = model.row_outputs, model.squeezed
        self._cells = {name: OutputCells(t, squeezed.get(name, ())) for name, t in outputs.items()}

    def schema(self, sample: pa.RecordBatch) -> pa.Schema:
        """The result's columns. The first good row is run, since a declared rank may be wrong."""
        feeds, example = self._matching.feeds(sample), {}
        failure = next(iter(feeds.errors.values()), "The data has no rows.")
        for _, outcome in self._outcomes(feeds):
            if not isinstance(outcome, RebatchError):
                for name, rows in outcome.items():
                    example[name] = rows[0] if isinstance(rows, list) else rows[0, ...]
                break
            failure = str(outcome)
        fields = [("row", pa.int64()), *map(sample.schema.field, self._matching.passed)]
        for name, cells in self._cells.items():
            if (found := cells.type(example.get(name))) is None:
                raise ModelError(
                    f"The model does not declare the shape of the output {name!r}, and none of the "
                    f"first {len(sample)} rows shows it. {'' if example else failure}".strip()
                )
            fields.append((name, found))
        return pa.schema([*fields, ("error", pa.string())])

    def score(
        self, batch: pa.RecordBatch, first_row: int, schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """The results of all rows, in order, in pieces of about `PIECE_BYTES`."""
        feeds = self._matching.feeds(batch)
        types = {name: schema.field(name).type for name in self._cells}
        errors = np.full(len(batch), None, object)
        errors[list(feeds.errors)] = list(feeds.errors.values())
        is_good = np.ones(len(batch), bool)
        is_good[list(feeds.errors)] = False
        waiting: list[dict[str, list[Any]]] = []

        def piece(start: int, stop: int) -> pa.RecordBatch:
            good, messages = is_good[start:stop], pa.nulls(stop - start, pa.string())
            outputs = [joined([p for w in waiting for p in w[n]], t) for n, t in types.items()]
            waiting.clear()
            if not good.all():
                places = pa.array(good.cumsum() - 1, mask=~good)
                outputs = [cells.take(places) for cells in outputs]
                messages = pa.array(errors[start:stop], pa.string())
            passed = [batch[name][start:stop] for name in self._matching.passed]
            rows = pa.array(np.arange(first_row + start, first_row + stop, dtype=np.int64))
            return pa.record_batch([rows, *passed, *outputs, messages], schema=schema)

        start = nbytes = 0
        for positions, outcome in self._outcomes(feeds):
            try:
                if isinstance(outcome, RebatchError):
                    raise outcome
                waiting.append({n: self._cells[n].parts(outcome[n], t) for n, t in types.items()})
                nbytes += sum(map(bytes_of, outcome.values()))
            except RebatchError as error:
                errors[positions], is_good[positions] = str(error), False
            if nbytes >= PIECE_BYTES:
                stop = int(positions[-1]) + 1
                yield piece(start, stop)
                start, nbytes = stop, 0
        if start < len(batch):
            yield piece(start, len(batch))

    def rows_of(self, result: pa.RecordBatch, position: int) -> dict[str, Any]:
        """The outputs of a row that did not fail, read back as the original returns them."""
        return {name: cells.value(result[name][position]) for name, cells in self._cells.items()}

    def _outcomes(self, feeds: Feeds) -> Iterator[tuple[Array, dict[str, Column] | RebatchError]]:
        """The positions of some rows, in order, with their outputs or the fault that they have."""
        groups, done = feeds.groups, 0
        if not groups:
            return
        positions = np.concatenate([group.positions for group in groups])
        if len(groups) == 1:
            parts = self._mapper.stacked(groups[0].arrays, len(positions))
        else:
            places = [(g.arrays, k) for g in groups for k in range(len(g.positions))]
            order = positions.argsort()
            positions = positions[order]
            rows = (
                {name: array[k, ...] for name, array in arrays.items()}
                for arrays, k in map(places.__getitem__, order.tolist())
            )
            parts = (
                (1, got if isinstance(got, RebatchError) else {n: [v] for n, v in got.items()})
                for got in self._mapper.outcomes(rows, WINDOW_ROWS)
            )
        for count, outcome in parts:
            if isinstance(outcome, RebatchError) and not is_fault_of_row(outcome):
                raise outcome
            yield positions[done : done + count], outcome
            done += count


def write(
    path: Path,
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    metadata: Callable[[], dict[str, str]] = dict,
) -> None:
    """Write one Parquet file, and hold no more than one of its row groups at a time.

    `metadata` is called after the last batch.
    """
    # Dictionaries and statistics take most of a writer's time, and are of no use for scores.
    texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    with pq.ParquetWriter(
        path,
        schema,
        use_dictionary=texts,
        write_statistics=["row", "error"],
        column_encoding={"row": "DELTA_BINARY_PACKED"},
    ) as writer:
        for held in gathered(batches, lambda batch: batch.nbytes, PIECE_BYTES):
            writer.write_table(pa.Table.from_batches(held))
            held.clear()  # or it would stay in memory while the next row group is gathered
        writer.add_key_value_metadata(metadata())
