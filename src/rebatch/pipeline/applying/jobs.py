"""The jobs of `rebatch apply`. Each runs in the folder of its plan."""

from __future__ import annotations

import base64
import contextlib
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import threadpoolctl

from rebatch import host
from rebatch.api.dataset_model import convert_on
from rebatch.api.dataset_shards import ShardRunner
from rebatch.datasets.reading import DataSet, seekable
from rebatch.errors import RebatchError, SurroundingsError, quoted
from rebatch.files import atomic, layout, stamps
from rebatch.pipeline import blame, tasks
from rebatch.pipeline.applying import sizing
from rebatch.pipeline.applying.plan import Plan, Prepared, Verdict

_SAMPLED_ROWS, _SAMPLED_PLACES = 256, 16


def prepare(marker: str, threads: str) -> None:
    """Convert an original, try the model on a sample of the data, and cut the shards."""
    with _job(marker, int(threads)) as plan:
        data = DataSet.model_validate_json(plan.data_set)
        # A sample has to reach all of the data, so one that has few places to start is copied.
        data = seekable(data, math.ceil(data.rows / _SAMPLED_PLACES), plan.folder / "data")
        # With shards from an earlier run, only the data's place can have changed.
        prepared = plan.prepared() or _tried_out(plan, data, int(threads))
        data = seekable(data, prepared.shard_rows, plan.folder / "data")
        prepared.data, prepared.data_copy = data.model_dump_json(), data.copied_to
        is_exact = plan.settings.shard_rows is not None
        prepared.cuts = prepared.cuts or data.cuts(prepared.shard_rows, is_exact)
        _require_unchanged(plan)
        tasks.write(prepared, plan.folder / "prepared.json")


def _tried_out(plan: Plan, data: DataSet, threads: int) -> Prepared:
    sample, model = data.sample(_SAMPLED_ROWS, plan.settings.seed), plan.model.path
    if not plan.is_converted:
        model = plan.folder / layout.batched_name(model.stem)
        settings = plan.settings.model_copy(update={"threads": threads})
        convert_on(sample, plan.model.path, model, settings)
    runner = ShardRunner(model, data.schema(), plan.settings)
    (schema, seconds), notes = runner.try_out(sample), []
    if states := runner.model.state.values():
        notes.append(
            f"The model has states ({quoted(states)}), but its rows are independent here. "
            "A state without a column starts afresh in each row."
        )
    if runner.model.is_random or plan.original is None:
        why = "draws random numbers" if plan.original else "has no original beside it"
        notes.append(f"The model {why}, so no row was compared with the original.")
    return Prepared(
        model=None if plan.is_converted else Path(model.name),
        schema_of_results=base64.b64encode(schema.serialize()).decode(),
        shard_rows=sizing.shard_rows(plan, seconds),
        seconds_per_row=seconds,
        notes=notes,
    )


def run_shard(marker: str, threads: str) -> None:
    with _job(marker, int(threads)) as plan:
        prepared, number = plan.prepared(), int(Path(marker).stem)
        if prepared is None or plan.verdict() or plan.file_of(number).exists():
            return
        data, shard = DataSet.model_validate_json(prepared.data), plan.shards(prepared.cuts)[number]
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(prepared.schema_of_results)))
        model = plan.folder / prepared.model if prepared.model else plan.model.path
        scratch = plan.marker_of(number).with_suffix("")
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed attempt has left
        scratch.mkdir()
        with atomic.staging(scratch / "shard.parquet") as staged:
            runner = ShardRunner(model, data.schema(), plan.settings)
            runner.write(staged, data, shard, schema, plan.original)
            _require_unchanged(plan)
            atomic.move(staged, plan.file_of(number))
        scratch.rmdir()


@contextlib.contextmanager
def _job(marker: str, threads: int) -> Iterator[Plan]:
    """A fault of the machine fails the job. Any other is stored, since a retry would not help."""
    plan = Plan.model_validate_json(Path("plan.json").read_bytes())
    threads = host.usable_threads(threads)
    own = min(threads, plan.settings.threads or threads)
    plan.settings = plan.settings.model_copy(update={"threads": own})
    pa.set_cpu_count(threads)
    try:
        _require_unchanged(plan)
        with blame.on_the_machine(), threadpoolctl.threadpool_limits(threads):
            yield plan
    except SurroundingsError as error:
        raise SystemExit(str(error)) from None
    except RebatchError as error:
        verdict = Verdict(kind=type(error).__name__, message=str(error))
        tasks.write(verdict, plan.folder / "verdict.json")
    Path(marker).touch()


def _require_unchanged(plan: Plan) -> None:
    for path, stamp in (plan.model.stamps | plan.data.stamps).items():
        if not stamps.is_alike(stamps.stamp(Path(path)), stamp):
            raise SurroundingsError(f"{path} has changed, or this host cannot find it.")
