"""Run a batched model over rows of a data set."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rebatch.api.dataset_model import every_row_fails
from rebatch.api.load import load
from rebatch.datasets import scoring
from rebatch.datasets.columns import Matching
from rebatch.datasets.reading import DataSet
from rebatch.results.applying import SHARD_KEY, Shard
from rebatch.runtime.arrays import row_bytes
from rebatch.settings import ApplySettings
from rebatch.verification import spot_check
from rebatch.verification.spot_check import Spot

_TRIAL_SECONDS = 1.0
_SPOT_BYTES = 256 << 20


class ShardRunner:
    def __init__(self, model: Path, columns: pa.Schema, settings: ApplySettings) -> None:
        self._runner = load(
            model,
            provider=settings.providers[0],
            threads=settings.threads,
            custom_op_libraries=settings.custom_op_libraries,
        )
        self.model, self._settings = self._runner.model, settings
        self._matching = Matching(self.model, columns, settings.columns)
        self._scorer = scoring.Scorer(self._runner, self._matching)

    def try_out(self, sample: pa.RecordBatch) -> tuple[pa.Schema, float]:
        """The schema of the results, and the seconds for each row. Some row has to succeed."""
        schema = self._scorer.schema(sample)
        errors: list[str | None] = []
        started, seconds, count = time.perf_counter(), [], 1
        while len(errors) < len(sample):
            before, rows = time.perf_counter(), sample.slice(len(errors), count)
            for result in self._scorer.score(rows, 0, schema):
                errors += result["error"].to_pylist()
            seconds.append((time.perf_counter() - before) / len(rows))
            if None in errors and time.perf_counter() - started > _TRIAL_SECONDS:
                break
            count *= 2
        if None not in errors:
            raise every_row_fails(len(errors), str(errors[0]))
        return schema, min(seconds[-2:])

    def write(
        self, path: Path, data: DataSet, shard: Shard, schema: pa.Schema, original: Path | None
    ) -> None:
        """Write the shard's file, fill in its counts, and check a few rows against the original."""
        is_checked = original is not None and not self.model.is_random
        rng, rows = np.random.default_rng([self._settings.seed, shard.start]), shard.rows
        chosen = shard.start + rng.choice(rows, min(rows, spot_check.KEPT_ROWS), replace=False)
        spots: dict[int, Spot] = {}

        def results() -> Iterator[pa.RecordBatch]:
            first = shard.start
            for batch in data.read(shard.start, shard.stop):
                done = 0
                for result in self._scorer.score(batch, first, schema):
                    _count_failures(result, shard)
                    for place in (chosen - first - done).tolist() if is_checked else ():
                        if 0 <= place < len(result) and _bytes(spots) < _SPOT_BYTES:
                            spots.update(self._spot(batch.slice(done + place, 1), result, place))
                    done += len(result)
                    yield result
                first += len(batch)
            if original and spots:
                kept = [spots[number] for number in chosen.tolist() if number in spots]
                shard.checked = spot_check.check(kept, original, self.model, self._settings)
            shard.is_done = True

        scoring.write(path, results(), schema, lambda: {SHARD_KEY: shard.model_dump_json()})

    def _spot(self, row: pa.RecordBatch, result: pa.RecordBatch, place: int) -> dict[int, Spot]:
        if result["error"][place].is_valid:
            return {}
        [group], number = self._matching.feeds(row).groups, result["row"][place].as_py()
        inputs = self._runner.first_states() | {
            n: a[0, ...].copy() for n, a in group.arrays.items()
        }
        outputs = self._scorer.rows_of(result, place)
        tensors = {n: np.array(a) for n, a in outputs.items() if self.model.outputs[n].dtype}
        return {number: Spot(number, inputs, tensors)}


def _count_failures(result: pa.RecordBatch, shard: Shard) -> None:
    errors = result["error"]
    shard.failed += len(errors) - errors.null_count
    if shard.failed and shard.first_error is None:
        place = pc.index(errors.is_valid(), True).as_py()
        shard.first_error = f"Row {result['row'][place]}: {errors[place]}"


def _bytes(spots: dict[int, Spot]) -> int:
    return sum(row_bytes(spot.inputs) + row_bytes(spot.outputs) for spot in spots.values())
