"""Give each stage its own version, so that a run redoes only what a change concerns.

A stage's *basis* is the settings, files and libraries that it reads. The stage keeps its version,
and so its record, while its basis and the stages before it stay as they are.
"""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

import rebatch
from rebatch import providers
from rebatch.files import listing, stamps
from rebatch.pipeline import publishing, tasks, timings
from rebatch.pipeline.discovery import FoundModel
from rebatch.pipeline.nodes import Site
from rebatch.pipeline.tasks import IN_TURN, REUSING, Basis, InTurnTask, ModelTask
from rebatch.results import ChainResult, ModelResult
from rebatch.settings import (
    BenchSettings,
    ConvertSettings,
    JobSettings,
    OptimizeSettings,
    RuntimeSettings,
    TuneSettings,
    VerifySettings,
)

_VERIFYING = {*VerifySettings.model_fields, "external_data"}
_RUNNING = {"inputs", "custom_op_libraries"}
_SETTINGS = {
    "fetch": set(),
    # The original is run to settle doubtful axes, and to find a custom operator's shapes.
    "convert": {*ConvertSettings.model_fields, *_RUNNING, "external_data", "allow_nan"},
    "tune": {*TuneSettings.model_fields, "time_every_model"},
    "optimize": {*OptimizeSettings.model_fields},
    "verify": _VERIFYING,
    "drift": {*ConvertSettings.model_fields, *_RUNNING, "seed", "effort", "max_drift"},
    "publish": set(),
    "benchmark": {*BenchSettings.model_fields, "time_every_model"},
}
_SOURCE_SETTINGS = {"demo": {"seed"}, "chain": _VERIFYING}
_WRITE_A_MODEL = ("convert", "tune", "optimize", "verify")


class Redo(BaseModel):
    """A stage that a run has to do."""

    stage: str
    reason: str | None = None  # None if it only follows a stage that is done again


def versions(settings: RuntimeSettings) -> dict[str, str]:
    """The version of each library that decides the results under these settings."""
    return _installed(*(p for name in settings.providers for p in providers.named(name).packages))


@functools.cache
def _installed(*packages: str) -> dict[str, str]:
    found = {"rebatch": rebatch.__version__}
    for name in ("onnx", "onnxruntime", "onnxruntime-gpu", *packages):
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def settings_read_by(stage: str, found: FoundModel) -> list[str]:
    """A setting that no stage claims counts for all of them, so a new one cannot be forgotten."""
    own = _SOURCE_SETTINGS.get(found.kind, set()) if stage == "source" else _SETTINGS[stage]
    claimed = set().union(*_SETTINGS.values())
    return [name for name in JobSettings.model_fields if name in own or name not in claimed]


def settings_for(stage: str, task: ModelTask) -> JobSettings:
    """A job sees defaults in place of the other settings, so none can act without a new version."""
    names = settings_read_by(stage, task.found)
    return JobSettings().model_copy(update={name: getattr(task.settings, name) for name in names})


def named_files(settings: JobSettings) -> list[Path]:
    """The files that any of these settings name."""
    values = (value if isinstance(value, list) else [value] for _, value in settings)
    return [item for items in values for item in items if isinstance(item, Path)]


def assign(task: ModelTask, site: Site, fresh: ModelTask | None) -> list[Redo]:
    """Fill in the task's bases and versions. Returns the stages that then have work to do.

    `fresh` is the nearest model before this one in its entry that is converted anew.
    """
    task.bases = {stage: _basis(stage, task, site) for stage in task.stages}
    described = task.home / "task.json"
    if (earlier := tasks.read(ModelTask, described)) is None:
        is_new = not described.exists()
        reasons = {task.stages[0]: "the model is new" if is_new else "rebatch was upgraded"}
    else:
        reasons = _outdated(task, earlier, fresh)
    redo: list[Redo] = []
    before = ""
    for stage in task.stages:
        last = earlier.versions.get(stage) if earlier else None
        # The last version goes into the hash, so that a stage can be redone on the same basis.
        new = stamps.short_hash(stage, task.bases[stage], before, last, digits=12)
        keeps = not reasons.keys() & task.stages[: task.stages.index(stage) + 1]
        task.versions[stage] = before = last if keeps and last else new
        if not keeps or not task.record(stage).exists():
            unfinished = None if redo else "it did not finish in the last run"
            redo.append(Redo(stage=stage, reason=reasons.get(stage, unfinished)))
    return redo


def assign_in_turn(task: InTurnTask, members: Sequence[ModelTask], site: Site) -> None:
    own = members[0].bases["benchmark"]
    settings = _hashes(task.settings, settings_read_by("benchmark", members[0].found))
    basis = own.model_copy(
        update={"settings": settings, "files": {}, "node": site.node(IN_TURN, task.settings)}
    )
    timed = [(member.key, member.versions["benchmark"]) for member in members]
    task.bases, prefix = {IN_TURN: basis}, stamps.short_hash(basis, timed)
    earlier = tasks.read(InTurnTask, task.home / "task.json")
    version = earlier.versions[IN_TURN] if earlier else ""
    record = tasks.read(ChainResult, earlier.record(IN_TURN)) if earlier else None
    if not version.startswith(prefix) or timings.is_unreliable(IN_TURN, record):
        version = prefix + stamps.short_hash(version, digits=4)
    task.versions = {IN_TURN: version}


def _hashes(settings: JobSettings, names: Sequence[str]) -> dict[str, str]:
    values = settings.model_dump(mode="json")
    return {name: stamps.short_hash(values[name], digits=12) for name in names}


def _basis(stage: str, task: ModelTask, site: Site) -> Basis:
    settings, is_first = settings_for(stage, task), stage == task.stages[0]
    files = [*(task.found.files if is_first else ()), *named_files(settings)]
    return Basis(
        source=stamps.short_hash(task.found, digits=12) if is_first else "",
        settings=_hashes(settings, settings_read_by(stage, task.found)),
        files={str(path): stamps.stamp(path) for path in files},
        libraries=versions(settings),
        node=site.node(stage, settings) if stage in REUSING else "",
    )


def _outdated(task: ModelTask, earlier: ModelTask, fresh: ModelTask | None) -> dict[str, str]:
    """Why stages need a new version. Each cause is given once, at the first stage that it hits."""
    causes: dict[str, list[str]] = {stage: [] for stage in task.stages}
    records = {stage: tasks.read(ModelResult, earlier.record(stage)) for stage in earlier.stages}
    latest = next(filter(None, reversed(records.values())), None) or earlier.empty_result()
    for stage in task.stages:
        if stage not in earlier.stages:
            causes[stage].append(f"{stage} was turned on")
            continue
        if (before := earlier.stage_before(stage)) and before not in task.stages:
            causes[stage].append(f"{before} was turned off")
        causes[stage] += _differences(earlier.bases[stage], task.bases[stage])
        causes[stage] += _damage(stage, earlier, records[stage])
        if stage in REUSING and timings.is_unreliable(stage, records[stage]):
            causes[stage].append("the last timings were unreliable")
    if fresh and "drift" in causes and _may_precede(fresh, latest):
        causes["drift"].append(f"{fresh.found.name}, which comes before it, is new or changed")
    # Only a job finds out which data files a model has.
    for path, stamp in latest.source.stamps.items():
        if stamps.stamp(Path(path)) != stamp:
            causes[task.stages[0]].append(f"{path} changed")
    if not publishing.is_intact(earlier):
        causes["publish"].append(f"the published file {task.published} was changed or deleted")
    elif (last := records["publish"]) and last.published and not publishing.holds(earlier, last):
        # A failure in the benchmark stands for as long as the benchmark's record does.
        stands = "benchmark" in causes and not causes["benchmark"]
        if not stands or latest.status == "pass":
            causes["publish"].append(f"the published file {task.published} was withdrawn")
    reasons, told = {}, set[str]()
    for stage, own in causes.items():
        if untold := [cause for cause in dict.fromkeys(own) if cause not in told]:
            reasons[stage] = "; ".join(untold)
            told.update(untold)
    return reasons


def _differences(before: Basis, now: Basis) -> Iterator[str]:
    files = [path for path in _changed(before.files, now.files) if path in before.files]
    yield from (f"{path} changed" for path in files if path in now.files)
    if before.source != now.source and not any(path in now.files for path in files):
        yield "its source changed"
    yield from (f"the setting {name} changed" for name in _changed(before.settings, now.settings))
    for name in _changed(before.libraries, now.libraries):
        yield f"the version of {name} changed"
    if before.node != now.node and before.settings == now.settings:
        yield f"the last timings are of another kind of node ({before.node})"


def _may_precede(other: ModelTask, result: ModelResult) -> bool:
    """Whether an earlier model is no further back than the one that the drift was measured from."""
    if result.drift is None:
        return True
    return listing.natural(other.found.location) >= listing.natural(result.drift.location)


def _changed(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name in before | now if before.get(name) != now.get(name)]


def _damage(stage: str, task: ModelTask, record: ModelResult | None) -> Iterator[str]:
    """What is gone from a stage's folder. A stage that merely did not finish keeps its version."""
    model = task.model_written_by(stage)
    if record is None:
        if any(task.record(later).exists() for later in task.stages[task.stages.index(stage) :]):
            yield f"{task.record(stage)} is missing or damaged"
    elif record.status == "pass" and stage in _WRITE_A_MODEL and not model.exists():
        yield f"{model} is missing"
