"""The plans and timings that were measured, kept for the other models of the same series.

They are stored apart from the model that was timed, since a training run deletes and overwrites
its checkpoints.
"""

from __future__ import annotations

import time
from pathlib import Path

from pydantic import BaseModel

from rebatch.errors import SurroundingsError
from rebatch.files import stamps
from rebatch.pipeline import series, tasks
from rebatch.pipeline.series import Roster
from rebatch.pipeline.tasks import IN_TURN, InTurnTask, ModelTask, Task
from rebatch.results import ChainResult, ModelResult, NodeTimings


class Stored(BaseModel):
    node: str
    architecture: str
    created: float
    model: ModelResult | None = None
    in_turn: ChainResult | None = None


def is_unreliable(stage: str, record: ModelResult | ChainResult | None) -> bool:
    timed = record and getattr(record, "tuning" if stage == "tune" else "recommendation")
    return bool(timed and timed.unreliable)


def conditions(task: Task, stage: str) -> str:
    """A hash of all that planning knows of a timing: its settings, libraries and kind of node."""
    timed = [name for name in ("tune", "optimize", "benchmark", IN_TURN) if name in task.bases]
    return stamps.short_hash([task.bases[name] for name in timed[: timed.index(stage) + 1]])


def _folder(task: Task) -> Path:
    return task.outdir / tasks.WORK / "timings" / task.entry


def may_have(task: Task, stage: str) -> bool:
    """Whether any series of the task's entry was timed under the same conditions."""
    return any(_folder(task).glob(f"{stage}-{conditions(task, stage)}-*"))


def path_for(task: Task, stage: str, roster: Roster | None) -> Path | None:
    """Where the timings that would describe this task are stored. None if its series is unknown.

    Tuning depends on the architecture. A benchmark also depends on what was made of it, which is
    why that needs the record of the stage before it.
    """
    subject: list[object] = []
    if isinstance(task, InTurnTask):
        paths = [path_for(model, "benchmark", roster) for model in series.members_in_turn(task)]
        subject = [path and path.name for path in paths]
    elif isinstance(task, ModelTask) and roster:
        subject = [roster.root[task.key].architecture]
        if stage != "tune":
            made = task.latest()[0]
            looped = len(made.conversion.looped) if made.conversion else 0
            variant = made.tuning.kept if made.tuning else "plain"
            subject = [roster.architecture(task.key, made.source), variant, looped]
    if not subject or None in subject:
        return None
    name = f"{stage}-{conditions(task, stage)}-{stamps.short_hash(subject, digits=12)}.json"
    return _folder(task) / name


def load(task: Task, stage: str) -> Stored:
    path = path_for(task, stage, Roster.of(task))
    if path is None or (stored := tasks.read(Stored, path)) is None:
        raise SurroundingsError(f"No {stage} results of its series are stored.")
    return stored


def save(task: Task, stage: str, result: ModelResult | ChainResult) -> None:
    roster = Roster.of(task)
    if roster is None or (path := path_for(task, stage, roster)) is None:
        return
    stored = Stored(node=task.bases[stage].node, architecture="", created=time.time())
    if isinstance(result, ChainResult):
        stored.in_turn = result
    elif architecture := roster.architecture(task.key, result.source):
        stored.model, stored.architecture = result, architecture
    else:
        return
    tasks.write(stored, path)


def doubt(task: ModelTask, result: ModelResult) -> None:
    """Store that the benchmark behind this result has turned out to be unreliable."""
    path = path_for(task, "benchmark", Roster.of(task))
    if path and (stored := tasks.read(Stored, path)) and stored.model:
        stored.model.recommendation = result.recommendation
        tasks.write(stored, path)


def by_architecture(task: Task, first: str) -> dict[str, list[NodeTimings]]:
    """The newest benchmark on each kind of node for each series of an entry, `first` ahead."""
    found = filter(None, (tasks.read(Stored, p) for p in _folder(task).glob("benchmark-*.json")))
    nodes: dict[str, dict[str, NodeTimings]] = {}
    for stored in sorted(found, key=lambda stored: (stored.node != first, -stored.created)):
        if (model := stored.model) and model.timing_job and model.recommendation:
            nodes.setdefault(stored.architecture, {}).setdefault(
                stored.node,
                NodeTimings(
                    node=stored.node,
                    model=model.name,
                    job=model.timing_job,
                    variant=model.tuning.kept if model.tuning else None,
                    points=model.benchmark,
                    recommendation=model.recommendation,
                    gpu=model.gpu,
                ),
            )
    return {architecture: list(own.values()) for architecture, own in nodes.items()}
