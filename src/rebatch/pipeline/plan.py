"""Decide what a run consists of. This only reads, so a dry run leaves no trace in the results."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from rebatch.errors import UsageError, quoted
from rebatch.files import layout, stamps
from rebatch.pipeline import resources, tasks, versioning
from rebatch.pipeline.config import Config
from rebatch.pipeline.discovery import FoundModel, discover
from rebatch.pipeline.nodes import Site
from rebatch.pipeline.ownership import Ledger
from rebatch.pipeline.series import Roster
from rebatch.pipeline.tasks import IDENTIFY, EntryTask, InTurnTask, ModelTask, Task
from rebatch.report import REPORT_FILES, baseline, recognising
from rebatch.report.remarks import label
from rebatch.results import Summary
from rebatch.settings import JobSettings

# What the jobs import.
PRELOADED = ("rebatch.pipeline.jobs", "rebatch.pipeline.stages", "rebatch.report.page")


class Outlook(BaseModel):
    """How a model stands against the last run in the same results folder."""

    checkpoint: str
    name: str
    state: Literal["new", "changed", "unchanged", "no longer listed"]
    redo: list[versioning.Redo] = []  # in the order in which the stages run
    published: Path | None = None  # the published file that was there before the run


class Plan(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # as in `Settings`

    config: Config
    outdir: Path
    models: list[ModelTask]
    missing: list[FoundModel]
    entries: list[EntryTask]
    in_turn: list[InTurnTask]  # each of which may turn out to have nothing to time
    baseline: Summary | None
    warnings: list[str]
    # Of each of `models`, and then of those that are no longer listed, as it was before the run.
    outlooks: list[Outlook]

    @property
    def tasks(self) -> list[Task]:
        return [*self.entries, *self.models, *self.in_turn]

    def outlook(self, task: ModelTask) -> Outlook:
        return self._outlooks[task.found.checkpoint, task.found.name]

    @functools.cached_property
    def _outlooks(self) -> dict[tuple[str, str], Outlook]:
        return {(outlook.checkpoint, outlook.name): outlook for outlook in self.outlooks}

    @property
    def unlisted(self) -> dict[str, Path]:
        """The files that earlier runs published for models that this run lacks, by their labels."""
        return {
            label(outlook.checkpoint, outlook.name): outlook.published
            for outlook in self.outlooks
            if outlook.state == "no longer listed" and outlook.published
        }

    @property
    def suits_a_preloader(self) -> bool:
        """A GPU's driver cannot be used after a fork, and nothing says when it is first loaded."""
        has_work = any(outlook.redo for outlook in self.outlooks)
        return has_work and not resources.gpus(self.config.providers)

    @property
    def version(self) -> str:
        """Changes whenever the report would."""
        parts = [(task.key, task.versions) for task in self.tasks]
        earlier = self.config.baseline
        # If the baseline is this run's own summary, each run rewrites it. That is not a change.
        is_own = earlier is not None and earlier == self.outdir / "summary.json"
        compared = earlier and (str(earlier), is_own or stamps.stamp(earlier))
        shown = self.config.seed, self.config.deadline_ms, self.missing, self.warnings
        return stamps.short_hash(parts, shown, compared, digits=12)


def make_plan(config: Config, site: Site) -> Plan:
    """`config` has absolute paths, as `Config.anchored` gives them."""
    outdir = config.outdir
    if any(folder.exists() and not folder.is_dir() for folder in (outdir, *outdir.parents)):
        raise UsageError(f"outdir: {outdir} is a file, or lies below one. Give a folder.")
    ledger = Ledger(outdir)
    by_entry, left_out = discover(config, ledger.lists)
    found = [model for members in by_entry.values() for model in members]
    planned, entries = [], []
    for name, members in by_entry.items():
        own = _model_tasks(name, members, config, site)
        planned += own
        if len(own) > 1 or any({"drift", *tasks.REUSING} & {*task.stages} for task, _ in own):
            entries.append(_entry_task(name, [task for task, _ in own]))
    models = [task for task, _ in planned]
    _check_nothing_is_lost(outdir, models, ledger)
    checkpoints: dict[str, list[ModelTask]] = {}
    for task in models:
        checkpoints.setdefault(task.found.checkpoint, []).append(task)
    groups = [members for members in checkpoints.values() if len(members) > 1]
    timed = config.benchmark.enabled
    warnings = [*left_out, *config.unmatched(model.name for model in found)]
    warnings += [
        f"set-resources: there is no rule {rule!r}, so its resources go unused. "
        f"The rules are {quoted(tasks.RULES)}."
        for rule in site.resources
        if rule not in tasks.RULES
    ]
    if config.baseline is not None and not timed:
        warnings.append("baseline: nothing is compared with it, since the benchmark is turned off.")
    return Plan(
        config=config,
        outdir=outdir,
        models=models,
        missing=[model for model in found if model.kind == "missing"],
        entries=entries,
        in_turn=[_in_turn_task(members, config, site) for members in groups if timed],
        baseline=None if config.baseline is None else baseline.read(config.baseline),
        warnings=warnings,
        outlooks=[*(outlook for _, outlook in planned), *_no_longer_listed(outdir, found, ledger)],
    )


def _no_longer_listed(outdir: Path, found: list[FoundModel], ledger: Ledger) -> Iterator[Outlook]:
    """The models whose published files stay although they are gone from the config."""
    listed = {(model.checkpoint, model.name) for model in found}
    for checkpoint, name in sorted((one.checkpoint, one.name) for one in ledger.all()):
        published = outdir / checkpoint / layout.batched_name(name)
        if (checkpoint, name) not in listed and published.exists():
            yield Outlook(
                checkpoint=checkpoint, name=name, state="no longer listed", published=published
            )


def _check_nothing_is_lost(outdir: Path, models: list[ModelTask], ledger: Ledger) -> None:
    sources = {os.path.realpath(path) for task in models for path in task.found.files}
    for path in (path for task in models for path in task.published_models):
        if os.path.realpath(path) in sources:
            raise UsageError(
                f"outdir: publishing {path} would overwrite an original. Choose another."
            )
    reports = [outdir / name for name in REPORT_FILES]
    targets = [
        path
        for task in models
        for path in (task.published_models if task.settings.optimize else [task.published])
    ]
    foreign = [*filter(recognising.is_in_the_way, reports), *filter(ledger.is_in_the_way, targets)]
    if foreign:
        raise UsageError(
            f"outdir: the run would replace {quoted(map(str, foreign))}, and no record shows that "
            "rebatch wrote what is there. Move that away or delete it, or choose another outdir."
        )


def _key(label: str, *identity: str) -> str:
    """Users' names stay out of rule patterns, where braces and the like have a meaning."""
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', label)[:40]}-{stamps.short_hash(*identity, digits=12)}"


def _entry_key(name: str) -> str:
    return _key("entry", name)


def _model_tasks(
    entry: str, members: list[FoundModel], config: Config, site: Site
) -> list[tuple[ModelTask, Outlook]]:
    planned: list[tuple[ModelTask, Outlook]] = []
    fresh = None
    for found in (found for found in members if found.kind != "missing"):
        task = _model_task(entry, found, config, is_first=not planned)
        is_new = not (task.home / "task.json").exists()
        redo = versioning.assign(task, site, fresh)
        if any(stage.stage == "convert" for stage in redo):
            fresh = task
        outlook = Outlook(
            checkpoint=found.checkpoint,
            name=found.name,
            state="new" if is_new else "changed" if redo else "unchanged",
            redo=redo,
            published=task.published if task.published.exists() else None,
        )
        planned.append((task, outlook))
    return planned


def _model_task(entry: str, found: FoundModel, config: Config, is_first: bool) -> ModelTask:
    settings = config.for_model(found.name)
    for path in versioning.named_files(settings):
        if not path.is_file():
            raise UsageError(
                f"{path}, which the config names for {found.name!r}, does not exist. "
                "Check the path."
            )
    key = _key(found.name, found.checkpoint, found.name)
    if is_first and (
        earlier := tasks.read(ModelTask, config.outdir / tasks.WORK / key / "task.json")
    ):
        # A drift that was measured stays true when the checkpoints before this one are deleted.
        is_first = "drift" not in earlier.stages
    return ModelTask(
        outdir=config.outdir,
        key=key,
        entry=_entry_key(entry),
        label=label(found.checkpoint, found.name),
        versions=dict.fromkeys(ModelTask.stages_for(found, settings, is_first), ""),
        size=found.size + sum(_data_bytes(part) for part in found.parts if part.kind == "file"),
        settings=settings,
        found=found,
        identity=stamps.short_hash(found, list(map(stamps.stamp, found.files)), digits=12),
    )


def _entry_task(name: str, members: list[ModelTask]) -> EntryTask:
    versions = {task.key: task.versions["convert"] for task in members}
    task = EntryTask(
        outdir=members[0].outdir,
        key=_entry_key(name),
        entry=_entry_key(name),
        label=name,
        versions={IDENTIFY: stamps.short_hash(versions, digits=12)},
        size=0,
        settings=JobSettings(),
        members=list(versions),
        known={},
    )
    if earlier := tasks.read(EntryTask, task.home / "task.json"):
        roster = tasks.read(Roster, earlier.record(IDENTIFY))
        known = (roster.root if roster else earlier.known).items()
        task.known = {key: model for key, model in known if model.version == versions.get(key)}
    return task


def _data_bytes(found: FoundModel) -> int:
    """An estimate from the usual names of data files, since planning does not open the model."""
    path = Path(found.location)
    beside = (f"{path.name}.data", f"{path.name}_data", f"{path.stem}.data", f"{path.stem}.bin")
    return sum(data.stat().st_size for name in beside if (data := path.with_name(name)).is_file())


def _in_turn_task(members: list[ModelTask], config: Config, site: Site) -> InTurnTask:
    first, checkpoint = members[0], members[0].found.checkpoint
    task = InTurnTask(
        outdir=first.outdir,
        key=_key(checkpoint, checkpoint),
        entry=first.entry,
        label=label(checkpoint),
        versions={},
        size=0,  # that of the models which turn out to be timed
        settings=config.part(JobSettings, custom_op_libraries=first.settings.custom_op_libraries),
        checkpoint=checkpoint,
        candidates=[member.key for member in members],
    )
    versioning.assign_in_turn(task, members, site)
    return task
