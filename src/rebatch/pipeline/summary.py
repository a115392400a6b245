"""Gather a run's records into its summary, with a verdict for work that did not finish."""

from __future__ import annotations

import datetime
from pathlib import Path

from rebatch.api.outpaced import mark_outpaced
from rebatch.pipeline import publishing, tasks
from rebatch.pipeline.discovery import FoundModel
from rebatch.pipeline.plan import Plan
from rebatch.pipeline.tasks import InTurnTask, ModelTask, Task
from rebatch.report import baseline
from rebatch.results import ChainResult, ModelResult, Source, Summary


def gather(plan: Plan) -> Summary:
    models = [*map(_model, plan.models), *map(_missing, plan.missing)]
    checkpoints = [_in_turn(task) for task in plan.in_turn]
    mark_outpaced(models, checkpoints)
    return Summary(
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        seed=plan.config.seed,
        deadline_ms=plan.config.deadline_ms,
        models=models,
        checkpoints=checkpoints,
        baseline=None if plan.config.baseline is None else str(plan.config.baseline),
        changes=[] if plan.baseline is None else baseline.compare(plan.baseline, models),
        is_untimed=not plan.config.benchmark.enabled,
        warnings=plan.warnings,
    )


def _model(task: ModelTask) -> ModelResult:
    result, unfinished = task.latest()
    if unfinished is not None and result.status == "pass":
        result.status, result.cause = "error", _why_unfinished(task, unfinished)
        publishing.withdraw_if_replaced(task, result.source)
        if publishing.is_recorded(task) and publishing.is_intact(task):
            result.published = task.published.relative_to(task.outdir).as_posix()
    return result


def _missing(found: FoundModel) -> ModelResult:
    source = Source(path=found.location)
    return ModelResult(
        checkpoint=found.checkpoint,
        name=found.name,
        status="error",
        cause=found.problem,
        source=source,
    )


def _in_turn(task: InTurnTask) -> ChainResult:
    if (result := tasks.read(ChainResult, task.record(tasks.IN_TURN))) is not None:
        return result
    result = ChainResult(
        checkpoint=task.checkpoint, models=[member.found.name for member in task.members]
    )
    if any(member.latest()[1] for member in task.members):
        result.cause = "Not timed in turn, because a model's own jobs did not finish."
    else:
        result.status, result.cause = "error", _why_unfinished(task, tasks.IN_TURN)
    return result


def _why_unfinished(task: Task, stage: str) -> str:
    log = task.log(stage)
    if not log.exists():
        return f"The {stage} job did not start before the run ended. The next run tries again."
    cause = logged_cause(log) or "It was killed, or the run was stopped."
    return (
        f"The {stage} job did not finish: {cause.rstrip('.')}. "
        f"The next run tries again. Its log is {log}."
    )


def logged_cause(log: Path) -> str | None:
    """Why a job failed, as the job or its executor has written it into the job's log."""
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    causes = [
        line.removeprefix(tasks.CAUSE)
        for line in text.splitlines()
        if line.startswith((tasks.CAUSE, "Fatal Python error"))
    ]
    return causes[-1] if causes else None
