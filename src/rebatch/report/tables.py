"""The summary for spreadsheets and for CI systems."""

from __future__ import annotations

import csv
import datetime
import io
from xml.etree import ElementTree

from rebatch.report import wording
from rebatch.report.remarks import label
from rebatch.report.wording import printable, unreliable
from rebatch.results import ChainResult, ModelResult, Point, Summary

_MODEL_COLUMNS = ("checkpoint", "name", "status", "threads")
_POINT_COLUMNS = (
    *("batch", "rows_per_s", "loop_rows_per_s", "gain", "p50_ms", "p95_ms", "p99_ms", "samples"),
    *("settled", "peak_memory_mib", "eager_rows_per_s"),
)
_BUDGET_COLUMNS = (
    *("max_error", "max_flips", "within_budget", "independent", "error", "worst_error", "flips"),
    "recorded",
)
_SERIES_COLUMNS = ("timings_from", "drift", "drift_from", "last_good")


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula. The apostrophe keeps it text."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith("\t")
    return f"'{text}" if is_formula else text


def _doubts(model: ModelResult) -> str:
    advice = model.recommendation.unreliable if model.recommendation else None
    tuning = model.tuning.unreliable if model.tuning else None
    return "; ".join(filter(None, [advice, tuning and f"in tuning, {tuning}"]))


def _series_cells(model: ModelResult) -> list[object]:
    moved = (model.drift.error, model.drift.predecessor) if model.drift else (None, None)
    return [model.timings_from, *moved, model.last_good and model.last_good.path]


def as_csv(summary: Summary) -> str:
    """A line for each model and batch size, or one for a model that was not timed."""
    text = io.StringIO()
    writer = csv.writer(text)
    budgets = [model.verification and model.verification.budget for model in summary.models]
    budget_columns = _BUDGET_COLUMNS if any(budgets) else ()
    doubts = [_doubts(model) for model in summary.models]
    optional = [*budget_columns, "unreliable"] if any(doubts) else budget_columns
    writer.writerow([*_MODEL_COLUMNS, *_POINT_COLUMNS, "cause", *optional, *_SERIES_COLUMNS])
    for model, budget, doubt in zip(summary.models, budgets, doubts, strict=True):
        last = [getattr(budget, column, None) for column in budget_columns]
        last += [doubt] if any(doubts) else []
        last += _series_cells(model)
        points: list[Point | None] = [*model.benchmark] or [None]
        for point in points:
            fits = point is None or point.status == "ok"
            figures = [
                getattr(point, c, None) if fits or c == "batch" else None for c in _POINT_COLUMNS
            ]
            cause = model.cause if fits else "out of memory"
            writer.writerow(
                map(_cell, [*(getattr(model, c) for c in _MODEL_COLUMNS), *figures, cause, *last])
            )
    return text.getvalue()


def _timestamp(created: str) -> dict[str, str]:
    """JUnit's schema allows no time zone and no fraction of a second. The time is in UTC."""
    if not created:
        return {}
    moment = datetime.datetime.fromisoformat(created)
    moment = moment.astimezone(datetime.UTC) if moment.tzinfo else moment
    return {"timestamp": moment.strftime("%Y-%m-%dT%H:%M:%S")}


def as_junit(summary: Summary) -> str:
    failed_in_turn = [in_turn for in_turn in summary.checkpoints if in_turn.status != "pass"]
    cases: list[ModelResult | ChainResult] = [*summary.models, *failed_in_turn]
    counts = {
        "tests": str(len(cases)),
        "failures": str(sum(case.status == "fail" for case in cases)),
        "errors": str(sum(case.status == "error" for case in cases)),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(
        root, "testsuite", counts | _timestamp(summary.created), name="rebatch"
    )
    suite.extend([_test_case(case) for case in cases])
    # Models in turn are no test case unless they fail, and the count must not vary with the load.
    if warnings := [
        f"{label(in_turn.checkpoint)}: {warning}"
        for in_turn in summary.checkpoints
        if (warning := unreliable(in_turn.recommendation))
    ]:
        ElementTree.SubElement(suite, "system-out").text = printable("\n".join(warnings))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _test_case(case: ModelResult | ChainResult) -> ElementTree.Element:
    cause, replay, lines = printable(case.cause), "", [unreliable(case.recommendation)]
    if isinstance(case, ModelResult):
        name, check = case.name, case.verification
        if case.last_good:
            cause = f"{cause.rstrip('.')}. {printable(wording.last_good(case))}"
        if check and check.mismatch and check.mismatch.replay:
            replay = f"\n{printable(check.mismatch.replay)}"
        lines = [*wording.budget_verdicts(check), *lines, unreliable(case.tuning)]
        lines += [
            wording.timings_from(case),
            f"Drift: {wording.drift(case)}." if case.drift else "",
        ]
    else:
        name = " + ".join(case.models)
    seconds = f"{sum(job.seconds for job in case.jobs):.3f}"
    element = ElementTree.Element(
        "testcase", classname=printable(case.checkpoint), name=printable(name), time=seconds
    )
    if case.status != "pass":
        tag = "failure" if case.status == "fail" else "error"
        ElementTree.SubElement(element, tag, message=cause).text = cause + replay
    if output := "\n".join(filter(None, lines)):
        ElementTree.SubElement(element, "system-out").text = printable(output)
    return element
