"""Plan a run over a data set, have Snakemake do what is missing, and sum it up."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rebatch import host
from rebatch.errors import (
    LoopError,
    MismatchError,
    ModelError,
    SurroundingsError,
    UsageError,
    require_utf8,
)
from rebatch.files import atomic
from rebatch.pipeline import preloading, resources, starting, tasks
from rebatch.pipeline.applying import sizing
from rebatch.pipeline.applying.plan import WORK, Plan, Prepared
from rebatch.pipeline.config import absolute
from rebatch.pipeline.preloading import NO_CAUSE, logged_cause
from rebatch.results import Applied, Shard
from rebatch.settings import ApplySettings

_LOG = "snakemake.log"
_ERRORS = {kind.__name__: kind for kind in (UsageError, MismatchError, LoopError)}
# Called with the rows that are done, and the rows in all.
RowProgress = Callable[[int, int], None]


def apply(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    profile: str | Path | None = None,
    dry_run: bool = False,
    force: bool = False,
    snakemake_options: Sequence[str] = (),
    progress: RowProgress = lambda done, rows: None,
    **settings: Any,
) -> Applied:
    """Run `model` on each row of `data`, and write the results to the folder `out` as Parquet.

    `model` is a converted file, or an original, which is then converted and verified on rows of
    the data. A row that fails has its message in the column `error`, and counts in `failed`. After
    a kill or an error, the same call does only what is missing. `force` deletes the results of
    another model or other data, which are otherwise refused.

    The keywords are `columns` (the column, or the columns to join, for an input), `shard_rows`,
    `cores`, `original`, and those of `verify`. `profile` submits the jobs to a cluster.
    """
    started, chosen = time.perf_counter(), ApplySettings.of(settings)
    if importlib.util.find_spec("pyarrow") is None:
        raise UsageError("`apply` needs pyarrow. Install rebatch with its `data` extra.")
    paths = [absolute(path) for path in (model, data, out)]
    require_utf8(paths)
    cores = chosen.cores if profile else host.usable_threads(chosen.cores)
    command = starting.snakemake_command("workflow/apply.smk", profile, cores)
    command += snakemake_options
    with contextlib.ExitStack() as stack:
        if not (profile or dry_run or snakemake_options or resources.gpus(chosen.providers)):
            stack.enter_context(preloading.serving(["rebatch.pipeline.applying.jobs"]))
        # These are slow to import, which the preloader does meanwhile too.
        from rebatch.pipeline.applying import folder, planning

        plan = planning.make_plan(paths[0], paths[1], paths[2], chosen, bool(profile))
        done, notes = folder.survey(plan, force)
        if dry_run:
            return _foreseen(plan, done, command, notes)
        with atomic.staging(lock := plan.out / WORK / "lock"):
            lock.parent.mkdir(parents=True, exist_ok=True)
        held = stack.enter_context(tasks.locked(lock, plan.out))
        before = sum(shard.rows for shard in folder.begin(plan, force).values())
        if before < plan.rows:
            _run(plan, command, held, progress)
        done = folder.survey(plan, force=False)[0]
        prepared = _require_all(plan, done)
        shutil.rmtree(plan.folder / "data", ignore_errors=True)
    return Applied(
        folder=str(plan.out),
        rows=plan.rows,
        failed=sum(shard.failed for shard in done.values()),
        new_rows=plan.rows - before,
        seconds=time.perf_counter() - started,
        shards=[done[number] for number in sorted(done)],
        notes=[*notes, *prepared.notes],
    )


def _run(plan: Plan, command: list[str], lock: int, progress: RowProgress) -> None:
    def look() -> None:
        names, prepared = set(os.listdir(plan.out)), plan.prepared()  # noqa: PTH208
        shards = plan.shards(prepared.cuts) if prepared else []
        progress(sum(s.rows for s in shards if plan.file_of(s.number).name in names), plan.rows)

    with (plan.folder / _LOG).open("wb") as log:
        streams: dict[str, Any] = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL}
        # Snakemake holds the lock too, since it goes on if only this process is killed.
        snakemake = subprocess.Popen(command, cwd=plan.folder, pass_fds=[lock], **streams)
        starting.wait(snakemake, meanwhile=look)
    look()


def _require_all(plan: Plan, done: Mapping[int, Shard]) -> Prepared:
    if verdict := plan.verdict():
        raise _ERRORS.get(verdict.kind, ModelError)(verdict.message)
    prepared = plan.prepared()
    shards = plan.shards(prepared.cuts) if prepared else []
    missing = [shard.number for shard in shards if shard.number not in done]
    if prepared and not missing:
        return prepared
    logs = [plan.folder / "prepare.log", *(plan.marker_of(n).with_suffix(".log") for n in missing)]
    if not any(log.exists() for log in logs):  # such as a profile that Snakemake refuses
        lines = (plan.folder / _LOG).read_text("utf-8", "replace").strip().splitlines()
        last = lines[-1] if lines else ""
        raise SurroundingsError(f"No job was started: {last} See {plan.folder / _LOG}.")
    cause = next(filter(None, map(logged_cause, logs)), NO_CAUSE)
    what = f"{len(missing)} of {len(shards)} shards are missing" if missing else "No shard was run"
    raise SurroundingsError(
        f"{what}, since a job did not finish: {cause.rstrip('.')}. The same command goes on from "
        f"here. The logs are in {plan.folder}."
    )


def _foreseen(
    plan: Plan, done: Mapping[int, Shard], command: list[str], notes: list[str]
) -> Applied:
    from rebatch.datasets.reading import DataSet
    from rebatch.pipeline import snakemake_internals

    if prepared := plan.prepared():
        cuts = prepared.cuts
    else:
        is_given = plan.settings.shard_rows is not None
        cuts = DataSet.model_validate_json(plan.data_set).cuts(sizing.shard_rows(plan), is_given)
        notes.append(
            "The first job measures the model's speed, and sets the shards' walltime"
            f"{'' if is_given else ' and size'} by it."
        )
    shards = [done.get(shard.number, shard) for shard in plan.shards(cuts)]
    site, requests = snakemake_internals.site(command[command.index("--snakefile") :]), {}
    asked = {"mem_mb": plan.memory_mib(), "runtime": plan.minutes(prepared), "gpu": plan.gpus}
    if prepared is None:
        requests["prepare"] = site.foreseen("prepare", plan.prepare_threads, asked)
    if len(done) < len(shards):
        requests["shard"] = site.foreseen("shard", plan.shard_threads, asked)
    return Applied(
        folder=str(plan.out), rows=plan.rows, shards=shards, requests=requests, notes=notes
    )
