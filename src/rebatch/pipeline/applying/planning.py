"""Look at the model, the data and the folder of results, without writing anything."""

from __future__ import annotations

import secrets
from pathlib import Path

from rebatch.api.dataset_model import describe
from rebatch.datasets.reading import open_data
from rebatch.errors import UsageError
from rebatch.pipeline.applying import folder, sizing
from rebatch.pipeline.applying.plan import Plan
from rebatch.pipeline.config import absolute
from rebatch.settings import ApplySettings


def make_plan(
    model: Path, data: Path, out: Path, settings: ApplySettings, on_cluster: bool
) -> Plan:
    """The plan goes on with the run that is in `out`, if that is of the same model and data."""
    if len(settings.alternatives) > 1:
        raise UsageError("providers: give one. Only tuning chooses between several.")
    if out.resolve().is_relative_to(data.resolve()):
        raise UsageError(
            f"The results in {out} would become part of the data. Give another folder."
        )
    earlier, rows = folder.earlier_plan(out), open_data(data)
    found = describe(model, rows.schema().names, settings)
    model_files = folder.files(model, found.files, earlier.model if earlier else None)
    threads, slots = sizing.threads_and_slots(settings, model_files.bytes, on_cluster)
    for_jobs = {  # they run in another folder
        "threads": threads,
        "custom_op_libraries": list(map(absolute, settings.custom_op_libraries)),
        "inputs": absolute(settings.inputs)
        if isinstance(settings.inputs, Path)
        else settings.inputs,
    }
    plan = Plan(
        run=secrets.token_hex(6),
        out=out,
        model=model_files,
        is_converted=found.is_converted,
        original=found.original,
        data=folder.files(data, rows.files, earlier.data if earlier else None),
        data_set=rows.model_dump_json(),
        rows=rows.rows,
        settings=settings.model_copy(update=for_jobs),
        slots=slots,
    )
    sizing.shard_rows(plan)  # it refuses too many shards
    # Until there is a shard, the other settings may change too, and so the run starts afresh.
    if earlier and not folder.difference(plan, earlier) and folder.has_results(earlier):
        plan.run = earlier.run
    return plan
