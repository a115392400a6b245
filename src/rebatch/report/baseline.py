"""Compare a run's throughput with an earlier run's."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from rebatch.errors import UsageError
from rebatch.results import Change, Job, ModelResult, Summary

# Two loads of one file differ by about this much on a busy machine.
_LEAST_NOISE = 0.15


def read(path: Path) -> Summary:
    try:
        summary = Summary.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(
            f"baseline: cannot read {path}: {error.strerror}. Check the path."
        ) from error
    except (ValueError, ValidationError) as error:
        raise UsageError(
            f"baseline: {path} is not a summary.json of rebatch. Give an earlier run's."
        ) from error
    if summary.format > Summary(models=[]).format:
        raise UsageError(f"baseline: {path} was written by a newer rebatch. Upgrade to read it.")
    return summary


def compare(earlier: Summary, models: Sequence[ModelResult]) -> list[Change]:
    """A model is matched by checkpoint and name or, for a new checkpoint, by name alone."""
    timed = [model for model in earlier.models if model.benchmark]
    by_name = {model.name: model for model in timed}
    by_both = {(model.checkpoint, model.name): model for model in timed}
    changes = []
    for model in models:
        if (
            before := by_both.get((model.checkpoint, model.name)) or by_name.get(model.name)
        ) is None:
            continue
        points = {point.batch: point for point in before.benchmark if point.rows_per_s}
        for point in model.benchmark:
            if (old := points.get(point.batch)) and point.rows_per_s:
                noise = min(0.5, max(_LEAST_NOISE, old.spread + point.spread))
                changes.append(
                    Change(
                        checkpoint=model.checkpoint,
                        name=model.name,
                        batch=point.batch,
                        before_rows_per_s=old.rows_per_s,
                        after_rows_per_s=point.rows_per_s,
                        noise=noise,
                        slower=point.rows_per_s < old.rows_per_s * (1 - noise),
                        hardware_differs=_hardware_change(before, model),
                        unreliable=_doubt(model, "in this run")
                        or _doubt(before, "in the baseline"),
                    )
                )
    return changes


def timing_job(model: ModelResult) -> Job | None:
    return next((job for job in model.jobs if job.stage == "benchmark"), None)


def _doubt(model: ModelResult, when: str) -> str | None:
    reason = model.recommendation and model.recommendation.unreliable
    return f"{when}, {reason}" if reason else None


def _hardware_change(before: ModelResult, after: ModelResult) -> str | None:
    def hardware(model: ModelResult) -> str:
        job = timing_job(model)
        where = f"{job.cpu_model} ({', '.join(job.providers)})" if job else "unknown hardware"
        gpu = f", {model.gpu.name}" if model.gpu else ""
        return f"{where}{gpu}, {model.threads} threads"

    return (
        None
        if hardware(before) == hardware(after)
        else f"{hardware(before)} before, {hardware(after)} now"
    )
