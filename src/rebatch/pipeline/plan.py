"""Decide what a run consists of. This only reads, so a dry run leaves no trace in the results."""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import re
from pathlib import Path

from pydantic import BaseModel

import rebatch
from rebatch.errors import UsageError
from rebatch.files import stamps
from rebatch.pipeline import tasks
from rebatch.pipeline.config import Config
from rebatch.pipeline.discovery import FoundModel, discover
from rebatch.pipeline.publishing import is_intact
from rebatch.pipeline.tasks import InTurnTask, ModelTask
from rebatch.report import baseline
from rebatch.results import ModelResult, Summary
from rebatch.settings import JobSettings


class Plan(BaseModel):
    config: Config
    outdir: Path
    models: list[ModelTask]
    missing: list[FoundModel]
    in_turn: list[InTurnTask]
    baseline: Summary | None
    warnings: list[str]

    @property
    def version(self) -> str:
        """Changes whenever the report would."""
        parts = [(task.key, task.version) for task in (*self.models, *self.in_turn)]
        earlier = self.config.baseline
        # If the baseline is this run's own summary, each run rewrites it. That is not a change.
        is_own = earlier is not None and earlier == self.outdir / "summary.json"
        compared = earlier and (str(earlier), is_own or stamps.stamp(earlier))
        return stamps.short_hash(parts, self.missing, self.warnings, compared, digits=12)


@functools.cache
def versions(with_openvino: bool = False) -> dict[str, str]:
    found = {"rebatch": rebatch.__version__}
    for name in ("onnx", "onnxruntime", "onnxruntime-gpu", *["openvino"] * with_openvino):
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def make_plan(config: Config) -> Plan:
    """`config` has absolute paths, as `Config.anchored` gives them."""
    outdir = config.outdir
    if any(folder.exists() and not folder.is_dir() for folder in (outdir, *outdir.parents)):
        raise UsageError(f"outdir: {outdir} is a file, or lies below one. Give a folder.")
    found = discover(config)
    models = [
        _model_task(outdir, model, config.for_model(model.name))
        for model in found
        if model.kind != "missing"
    ]
    sources = {Path(part.location) for task in models for part in task.found.parts}
    for task in models:
        if task.published in sources:
            raise UsageError(
                f"outdir: publishing {task.published} would overwrite an original. Choose another."
            )
    by_checkpoint = itertools.groupby(sorted(models, key=_checkpoint), _checkpoint)
    groups = [members for _, group in by_checkpoint if len(members := list(group)) > 1]
    matched = {pattern for model in found for pattern in config.patterns_for(model.name)}
    return Plan(
        config=config,
        outdir=outdir,
        models=models,
        missing=[model for model in found if model.kind == "missing"],
        in_turn=[_in_turn_task(outdir, members, config) for members in groups],
        baseline=None if config.baseline is None else baseline.read(config.baseline),
        warnings=[
            f"models: the pattern {p!r} matches no model."
            for p in config.models
            if p not in matched
        ],
    )


def _checkpoint(task: ModelTask) -> str:
    return task.found.checkpoint


def _key(label: str, *identity: str) -> str:
    """Users' names stay out of rule patterns, where braces and the like have a meaning."""
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', label)[:40]}-{stamps.short_hash(*identity, digits=12)}"


def _model_task(outdir: Path, found: FoundModel, settings: JobSettings) -> ModelTask:
    named = [
        *settings.custom_op_libraries,
        *([settings.inputs] if isinstance(settings.inputs, Path) else []),
    ]
    for path in named:
        if not path.is_file():
            raise UsageError(
                f"{path}, which the config names for {found.name!r}, does not exist. "
                "Check the path."
            )
    identity = stamps.short_hash(found, list(map(stamps.stamp, found.files)), digits=12)
    files = list(map(stamps.stamp, named))
    fingerprint = stamps.short_hash(
        identity,
        files,
        settings.model_dump_json(),
        versions("openvino" in settings.providers),
        digits=12,
    )
    key = _key(found.name, found.checkpoint, found.name)
    earlier = tasks.read(ModelTask, outdir / tasks.WORK / key / "task.json")
    task = ModelTask(
        outdir=outdir,
        key=key,
        version=fingerprint,
        size=found.size + sum(_data_bytes(part) for part in found.parts if part.kind == "file"),
        settings=settings,
        found=found,
        identity=identity,
        fingerprint=fingerprint,
    )
    if earlier is not None:
        task.version = earlier.version
        if earlier.fingerprint != fingerprint or not _is_current(task):
            task.version = stamps.short_hash(fingerprint, earlier.version, digits=12)
    return task


def _data_bytes(found: FoundModel) -> int:
    """An estimate from the usual names of data files, since planning does not open the model."""
    path = Path(found.location)
    beside = (f"{path.name}.data", f"{path.name}_data", f"{path.stem}.data", f"{path.stem}.bin")
    return sum(data.stat().st_size for name in beside if (data := path.with_name(name)).is_file())


def _is_current(task: ModelTask) -> bool:
    """Whether the source files that a job has recorded, and the published copy, are unchanged."""
    result: ModelResult = task.latest()[0]
    return stamps.unchanged(result.source.stamps) and (result.published is None or is_intact(task))


def _in_turn_task(outdir: Path, members: list[ModelTask], config: Config) -> InTurnTask:
    checkpoint = members[0].found.checkpoint
    return InTurnTask(
        outdir=outdir,
        key=_key(checkpoint, checkpoint),
        version=stamps.short_hash([(task.key, task.version) for task in members], digits=12),
        size=sum(task.size for task in members),
        settings=config.part(
            JobSettings, custom_op_libraries=members[0].settings.custom_op_libraries
        ),
        checkpoint=checkpoint,
        members=members,
    )
