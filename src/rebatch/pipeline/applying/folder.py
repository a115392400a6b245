"""Keep `OUT` to the results of one model on one data set, and touch nothing else in it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from rebatch.errors import UsageError, quoted
from rebatch.files import stamps
from rebatch.pipeline import tasks
from rebatch.pipeline.applying.plan import WORK, Files, Plan
from rebatch.results.applying import SHARD_KEY, Shard

_MOST_HASHED_BYTES = 8 << 30


def files(path: Path, paths: Sequence[Path], earlier: Files | None) -> Files:
    """With a hash, a file that was only copied or touched is still the same."""
    found = {str(file): stamps.stamp(file) for file in paths}
    if earlier and earlier.stamps == found:
        return earlier
    size, digest = sum(file.stat().st_size for file in paths), None
    if size <= _MOST_HASHED_BYTES:
        # The names of a partitioned folder are values of its columns.
        names = [str(file.parent.relative_to(path)) for file in paths] if path.is_dir() else []
        digest = stamps.short_hash(stamps.sha256(paths), names, digits=64)
    return Files(path=path, stamps=found, sha256=digest, bytes=size)


def earlier_plan(out: Path) -> Plan | None:
    if (out.exists() and not out.is_dir()) or any(folder.is_file() for folder in out.parents):
        raise UsageError(f"{out} is a file, or lies below one. Give a folder for the results.")
    plans = sorted((out / WORK).glob("*/plan.json"))
    return tasks.read(Plan, plans[0]) if plans else None


def _visible(out: Path) -> Iterator[Path]:
    """The files that a reader takes for parts of the table."""
    for folder, folders, names in os.walk(out):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        yield from (Path(folder, name) for name in names if not name.startswith((".", "_")))


def _shard_in(path: Path) -> Shard | None:
    try:
        return Shard.model_validate_json(
            (pq.read_metadata(path).metadata or {})[SHARD_KEY.encode()]
        )
    except (OSError, KeyError, ValidationError, pa.ArrowException):
        return None


def has_results(plan: Plan) -> bool:
    """Or has jobs that may bring some."""
    return plan.prepared() is not None and (plan.verdict() is None or any(_visible(plan.out)))


def difference(plan: Plan, earlier: Plan | None) -> str | None:
    """What the earlier run's results are of, if not of the same as this plan's."""
    if earlier is None:
        return None
    if not plan.model.holds_the_same_as(earlier.model):
        return f"another model than the one that is in {plan.model.path} now"
    if not plan.data.holds_the_same_as(earlier.data):
        return f"other data than what is in {plan.data.path} now"
    for name in ("columns", "axes", "state", "operators"):
        if getattr(plan.settings, name) != getattr(earlier.settings, name):
            return f"a run with other `{name}`"
    return None


def survey(plan: Plan, force: bool) -> tuple[dict[int, Shard], list[str]]:
    """The plan's finished shards by their numbers, and a note on the user's own files."""
    own, stale, others = _sorted_out(plan)
    if tables := [path for path in others if path.suffix.lower() == ".parquet"]:
        raise UsageError(
            f"{quoted(tables, 3)} would be read as results, and is no whole shard that rebatch "
            "wrote. Move that away, or give another folder."
        )
    if stale and not force:
        origin = difference(plan, earlier_plan(plan.out)) or "a run of which no record is left"
        raise UsageError(
            f"{plan.out} holds results of {origin}. Give another folder, or --force to delete them."
        )
    note = (
        f"{plan.out} also holds {quoted((path.relative_to(plan.out) for path in others), 3)}, so "
        "it does not read as one table. Readers skip a name that starts with '_'."
    )
    return own, [note] if others else []


def _sorted_out(plan: Plan) -> tuple[dict[int, Shard], list[Path], list[Path]]:
    """The plan's shards, those of other runs, and all other files, such as a renamed shard."""
    own, stale, others = {}, [], []
    for path in sorted(_visible(plan.out)):
        if (shard := _shard_in(path)) is None or path != plan.file_of(shard.number):
            others.append(path)
        elif shard.run == plan.run:
            own[shard.number] = shard
        else:
            stale.append(path)
    return own, stale, others


def begin(plan: Plan, force: bool) -> dict[int, Shard]:
    """Store the plan, and make Snakemake's markers agree with the shards that are there."""
    survey(plan, force)
    earlier = earlier_plan(plan.out)
    # Another run's folder goes first, so that none of its jobs can add a shard afterwards.
    for other in (plan.out / WORK).glob("*/plan.json"):
        if other.parent != plan.folder:
            shutil.rmtree(other.parent)
    done, stale, _ = _sorted_out(plan)
    for path in stale:
        path.unlink()
    tasks.write(plan, plan.folder / "plan.json")
    for name in ("verdict.json", "prepare.log"):
        (plan.folder / name).unlink(missing_ok=True)
    prepared = plan.prepared()
    is_moved = earlier is None or earlier.data_set != plan.data_set
    if not prepared or is_moved or (prepared.data_copy and not prepared.data_copy.exists()):
        (plan.folder / "prepared.done").unlink(missing_ok=True)
    plan.marker_of(0).parent.mkdir(exist_ok=True)
    for shard in plan.shards(prepared.cuts) if prepared else ():
        if shard.number in done:
            plan.marker_of(shard.number).touch()
        else:
            plan.marker_of(shard.number).unlink(missing_ok=True)
    return done
