"""What a dry run prints: each model, the stages that would run and why, and their requests."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rebatch.errors import ModelError
from rebatch.pipeline import tasks
from rebatch.pipeline.handover import Handover
from rebatch.pipeline.plan import Plan
from rebatch.pipeline.session import Run
from rebatch.pipeline.tasks import IDENTIFY, IN_TURN, InTurnTask, ModelTask, Task
from rebatch.report.remarks import label
from rebatch.report.terminal import say
from rebatch.report.wording import one_line
from rebatch.results import Result

_REASONS = {
    IN_TURN: "these models were not timed together on this kind of node yet",
    IDENTIFY: "its series are not known yet",
}
_UNLESS = {
    "tune": "if its series has a plan, reuse_plan takes that",
    "benchmark": "if its series has timings, reuse_timings takes those",
    IN_TURN: "the models may be one series, or their series may have been timed together",
}


class PlannedJob(Result):
    rule: str
    reason: str
    may_not_be_needed: str | None = None  # why, if only opening the models can tell
    request: str | None = None  # to the scheduler


class PlannedWork(Result):
    label: str
    checkpoint: str | None = None
    name: str | None = None  # of the model, if the work is one model's
    sources: list[str] = []
    state: str | None = None
    problem: str | None = None  # why it was not found, or its last verdict if that stands
    published: str | None = None
    jobs: list[PlannedJob] = []


class PlannedRun(Result):
    """What `rebatch run --dry-run --json` prints."""

    outdir: str
    work: list[PlannedWork]
    warnings: list[str]


def show(run: Run, jobs: Sequence[Any], handover: Handover | None) -> None:
    """Each job has the `key` of its task, the `name` of its rule, `threads` and `resources`."""
    plan = run.plan
    planned = PlannedRun(outdir=str(plan.outdir), work=[*_work(run, jobs)], warnings=plan.warnings)
    for work in planned.work:
        for line in _lines(work):
            say(one_line(line))
    say("This was a dry run.")
    if handover:
        tasks.write(planned, handover.planned)


def _work(run: Run, jobs: Sequence[Any]) -> Iterator[PlannedWork]:
    by_key: dict[str | None, dict[str, Any]] = collections.defaultdict(dict)
    for job in jobs:
        by_key[job.key][job.name] = job
    for task in run.plan.tasks:
        is_timed_in_turn = isinstance(task, InTurnTask) and run.roles.rule(task, IN_TURN)
        if by_key[task.key] or isinstance(task, ModelTask) or is_timed_in_turn:
            yield _describe(run, task, by_key[task.key])
    for found in run.plan.missing:
        yield PlannedWork(
            label=label(found.checkpoint, found.name),
            checkpoint=found.checkpoint,
            name=found.name,
            state="missing",
            problem=found.problem,
        )
    for name, path in run.plan.unlisted.items():
        yield PlannedWork(label=name, state="no longer listed", published=str(path))


def _describe(run: Run, task: Task, jobs: dict[str, Any]) -> PlannedWork:
    work = PlannedWork(label=task.label)
    reasons: dict[str, str | None] = {**_REASONS}
    if isinstance(task, ModelTask):
        outlook = run.plan.outlook(task)
        work.checkpoint, work.name, work.state = outlook.checkpoint, outlook.name, outlook.state
        work.sources = [part.location for part in task.found.parts]
        work.published = str(outlook.published) if outlook.published else None
        reasons = {redo.stage: redo.reason for redo in outlook.redo}
        if (result := task.latest()[0]).status != "pass":
            work.problem = f"The last verdict stands. {result.status}: {result.cause}"
    otherwise = "because Snakemake asks for it"  # it has reasons of its own, such as --forceall
    for stage in task.stages:
        if (rule := run.roles.rule(task, stage)) is None or rule not in jobs:
            continue
        reason = f"because {reasons[stage]}" if reasons.get(stage) else otherwise
        work.jobs.append(job := PlannedJob(rule=rule, reason=reason))
        if (task.key, stage) in run.roles.in_doubt:
            job.may_not_be_needed = _UNLESS[stage]
        if run.site and run.site.executor and rule not in tasks.ON_SUBMIT_HOST:
            job.request = run.site.submission(jobs[rule])
        otherwise = f"after {rule}"
    return work


def open_models(plan: Plan) -> None:
    from rebatch.files.load import load  # imports onnx, which planning otherwise does not

    parts = [part for task in plan.models for part in task.found.parts]
    paths = dict.fromkeys(Path(part.location) for part in parts if part.kind == "file")
    problems = [found.problem or "" for found in plan.missing]
    for path in paths:
        try:
            load(path)
        except ModelError as error:
            problems.append(str(error))
    if problems:
        raise ModelError("\n  ".join(["Not every model opens.", *map(one_line, problems)]))
    others = sum(part.kind != "file" for part in parts)
    unopened = f" {others} more exist only once a job has fetched or built them."
    say(f"Every ONNX file opens ({len(paths)}).{unopened if others else ''}")


def _lines(work: PlannedWork) -> Iterator[str]:
    if work.state == "missing":
        yield f"{work.label}: {work.problem}"
        return
    if work.state == "no longer listed":
        yield f"{work.label} is no longer listed, and stays published: {work.published}"
        return
    yield f"{work.label} from {', '.join(work.sources)}" if work.sources else work.label
    if work.problem:
        yield f"  {work.problem}"
    if not work.jobs:
        yield "  Up to date."
    for job in work.jobs:
        yield f"  {job.rule:<13} {job.reason}"
        if job.may_not_be_needed:
            yield f"  {'':<13} It may not be needed: {job.may_not_be_needed}."
        if job.request:
            yield f"  {'':<13} {job.request}"
