"""Gather a run's records into its summary, with a verdict for work that did not finish."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping
from pathlib import Path

from rebatch.pipeline import publishing, series, tasks, timings
from rebatch.pipeline.discovery import FoundModel
from rebatch.pipeline.plan import Plan
from rebatch.pipeline.preloading import NO_CAUSE, logged_cause
from rebatch.pipeline.series import Roster
from rebatch.pipeline.tasks import EntryTask, InTurnTask, ModelTask, Task
from rebatch.report import baseline
from rebatch.results import ChainResult, ModelResult, Series, Source, Summary


def gather(plan: Plan) -> Summary:
    models = [*map(_model, plan.models), *(_missing(one, plan.outdir) for one in plan.missing)]
    checkpoints = list(filter(None, map(_in_turn, plan.in_turn)))
    by_key = {task.key: task for task in plan.models}
    followed = [one for entry in plan.entries for one in _series(entry, by_key)]
    changes, not_compared = (
        baseline.compare(plan.baseline, models, followed) if plan.baseline else ([], [])
    )
    return Summary(
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        seed=plan.config.seed,
        deadline_ms=plan.config.deadline_ms,
        models=models,
        checkpoints=checkpoints,
        series=followed,
        max_drift=plan.config.max_drift,
        baseline=None if plan.config.baseline is None else str(plan.config.baseline),
        changes=changes,
        not_compared=not_compared,
        is_untimed=not plan.config.benchmark.enabled,
        warnings=plan.warnings,
    )


def _model(task: ModelTask) -> ModelResult:
    result, unfinished = task.latest()
    if unfinished is not None and result.status == "pass":
        result.status, result.cause = "error", _why_unfinished(task, unfinished)
    if result.status != "pass":
        kept = publishing.last_good(task.outdir, task.found)
        is_own = kept and publishing.holds(task, result)
        result.published = kept.path if kept and is_own else None
        result.last_good = None if is_own else kept
    return result


def _series(entry: EntryTask, models: Mapping[str, ModelTask]) -> Iterator[Series]:
    roster = tasks.read(Roster, entry.record(tasks.IDENTIFY))
    basis = models[entry.members[0]].bases.get("benchmark")
    nodes = timings.by_architecture(entry, basis.node) if basis else {}
    for architecture, keys in (roster.series() if roster else {}).items():
        if len(keys) > 1 or len(nodes.get(architecture, ())) > 1:
            yield Series(
                entry=entry.label,
                models=[models[key].label for key in keys],
                nodes=nodes.get(architecture, []),
            )


def _missing(found: FoundModel, outdir: Path) -> ModelResult:
    source = Source(path=found.location)
    return ModelResult(
        checkpoint=found.checkpoint,
        name=found.name,
        status="error",
        cause=found.problem,
        source=source,
        last_good=publishing.last_good(outdir, found),
    )


def _in_turn(task: InTurnTask) -> ChainResult | None:
    if (result := tasks.read(ChainResult, task.record(tasks.IN_TURN))) is not None:
        return result
    if not (members := series.members_in_turn(task)):
        return None
    result = ChainResult(checkpoint=task.checkpoint, models=[m.found.name for m in members])
    if any(member.latest()[1] for member in members):
        result.cause = "Not timed in turn, because a model's own jobs did not finish."
    else:
        result.status, result.cause = "error", _why_unfinished(task, tasks.IN_TURN)
    return result


def _why_unfinished(task: Task, stage: str) -> str:
    log = task.log(stage)
    if not log.exists():
        return f"The {stage} job did not start before the run ended. The next run tries again."
    cause = logged_cause(log) or NO_CAUSE
    return (
        f"The {log.stem} job did not finish: {cause.rstrip('.')}. "
        f"The next run tries again. Its log is {log}."
    )
