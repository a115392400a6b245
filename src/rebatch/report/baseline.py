"""Compare a run's throughput with an earlier run's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from rebatch.errors import UsageError, counted
from rebatch.results import Change, ModelResult, NotCompared, Series, Summary

# Two loads of one file differ by about this much on a busy machine.
_LEAST_NOISE = 0.15


def read(path: Path) -> Summary:
    try:
        summary = Summary.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(
            f"baseline: cannot read {path}: {error.strerror}. Check the path."
        ) from error
    except ValueError as error:
        raise UsageError(
            f"baseline: {path} is not a summary.json of rebatch. Give an earlier run's."
        ) from error
    if summary.format > Summary(models=[]).format:
        raise UsageError(f"baseline: {path} was written by a newer rebatch. Upgrade to read it.")
    return summary


def compare(
    earlier: Summary, models: Sequence[ModelResult], series: Sequence[Series]
) -> tuple[list[Change], list[NotCompared]]:
    """A timing that a series has in common is compared once, under one of their names."""
    timed = {model.label: model for model in earlier.models if _rates(model)}
    namesakes = {model.name: model for model in timed.values()}
    series_of = {label: each.models for each in series for label in each.models}
    alike: dict[object, list[ModelResult]] = {}
    for model in models:
        first = series_of.get(model.label, [model.label])[0]
        alike.setdefault((first, tuple(_rates(model).items())), []).append(model)

    changes: list[Change] = []
    not_compared: list[NotCompared] = []
    for group in alike.values():
        model = next((each for each in group if each.timings_from is None), group[0])
        source = [f"{model.checkpoint}/{model.timings_from}"] if model.timings_from else []
        labels = [model.label, *source, *reversed(series_of.get(model.label, []))]
        names = (label.rpartition("/")[2] for label in labels)
        matches = [*map(timed.get, labels), *map(namesakes.get, names)]
        before = next(filter(None, matches), None)
        if reason := _why_not(before, model):
            not_compared += [
                NotCompared(checkpoint=each.checkpoint, name=each.name, reason=reason)
                for each in group
            ]
        elif before:
            changes += _changes(before, model)
    return changes, not_compared


def _rates(model: ModelResult) -> dict[int, float]:
    return {point.batch: point.rows_per_s for point in model.benchmark if point.rows_per_s}


def _why_not(before: ModelResult | None, after: ModelResult) -> str | None:
    if not (rates := _rates(after)):
        return "this run has no timing"
    if before is None:
        return "the baseline has no timing of the same name or series"
    old = _rates(before)
    if not (common := rates.keys() & old.keys()):
        return "the two timings have no batch size in common"
    # Two measurements never agree in every digit, so this is one timing that a run has kept.
    if all(rates[batch] == old[batch] for batch in common):
        return "the baseline holds the very same timing, which was not measured again"
    return None


def _changes(before: ModelResult, after: ModelResult) -> Iterator[Change]:
    points = {point.batch: point for point in before.benchmark if point.rows_per_s}
    for point in after.benchmark:
        if (old := points.get(point.batch)) and point.rows_per_s:
            noise = min(0.5, max(_LEAST_NOISE, old.spread + point.spread))
            yield Change(
                checkpoint=after.checkpoint,
                name=after.name,
                batch=point.batch,
                before_rows_per_s=old.rows_per_s,
                after_rows_per_s=point.rows_per_s,
                noise=noise,
                slower=point.rows_per_s < old.rows_per_s * (1 - noise),
                hardware_differs=_hardware_change(before, after),
                unreliable=_doubt(after, "in this run") or _doubt(before, "in the baseline"),
            )


def _doubt(model: ModelResult, when: str) -> str | None:
    reason = model.recommendation and model.recommendation.unreliable
    return f"{when}, {reason}" if reason else None


def _hardware_change(before: ModelResult, after: ModelResult) -> str | None:
    def hardware(model: ModelResult) -> str:
        job = model.timing_job
        where = f"{job.cpu_model} ({', '.join(job.providers)})" if job else "unknown hardware"
        gpu = f", {model.gpu.name}" if model.gpu else ""
        return f"{where}{gpu}, {counted((job or model).threads, 'thread')}"

    old, new = hardware(before), hardware(after)
    return None if old == new else f"{old} before, {new} now"
