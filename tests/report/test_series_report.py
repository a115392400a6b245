import base64
import csv
import html
import io
import math
import re
from xml.etree import ElementTree

import pytest

from rebatch.api.outpaced import mark_outpaced
from rebatch.report import baseline
from rebatch.report.outcome import show_outcome
from rebatch.report.page import as_html
from rebatch.report.tables import as_csv, as_junit
from rebatch.results import (
    Accepted,
    AxisChoice,
    ChainResult,
    Conversion,
    Drift,
    Job,
    LastGood,
    ModelResult,
    NodeTimings,
    Point,
    Recommendation,
    Series,
    SizeCheck,
    Source,
    Summary,
    Verification,
)

JOB = Job(
    stage="benchmark",
    host="n1",
    cpu_model="CPU",
    job_id=None,
    cpus_granted=2,
    threads=2,
    providers=["cpu"],
    versions={},
)


def step(k, rate=1000.0, timed=1, batches=(1, 8)):
    points = [
        Point(batch=b, rows_per_s=rate * b, loop_rows_per_s=rate, p50_ms=1, p99_ms=2)
        for b in batches
    ]
    axes = {"x": AxisChoice(axis=0, reason="its only axis of size 1")}
    return ModelResult(
        checkpoint="run",
        name=f"step_{k}",
        published=f"run/step_{k}_batch.onnx",
        conversion=Conversion(inputs=axes, outputs={}, nodes_before=1, nodes_after=1),
        verification=Verification(sizes=[SizeCheck(batch=8, rows=8)]),
        drift=Drift(predecessor=f"step_{k - 1}", error=k / 1000) if k > 1 else None,
        timings_from=None if k == timed else f"step_{timed}",
        timed_by=None if k == timed else JOB,
        jobs=[JOB] * (k == timed),
        benchmark=points,
        recommendation=Recommendation(deadline_ms=20, best=points[-1]),
    )


def series(count, **timing):
    models = [step(k, **timing) for k in range(1, count + 1)]
    listed = Series(entry="run", models=[model.label for model in models])
    return Summary(models=models, series=[listed], deadline_ms=20)


def page_and_table(summary, tmp_path, capsys):
    show_outcome(summary, tmp_path, {}, {})
    return html.unescape(as_html(summary)), capsys.readouterr().out


def pictures(page):
    return [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)"', page)]


def test_a_series_has_one_section_and_each_warning_once(tmp_path, capsys):
    summary = series(50)
    for k, model in enumerate(summary.models):
        model.recommendation.unreliable = "the machine was busy"
        model.verification.boundary_flips = k + 1
        model.verification.flipped = Accepted(rows=1, max_abs_diff=0.1, output="y")
    summary.models[6].verification.padding_warning = "Do not pad."
    page, table = page_and_table(summary, tmp_path, capsys)
    assert page.count('<details class="model"') == page.count("its only axis of size 1") == 1
    assert len(pictures(page)) == 2
    for text in (page, table):
        assert text.count("the machine was busy") == text.count("rounding boundary,") == 1
        assert "Accepted 50 flips" in text and "The figures are those of step_50" in text
        assert re.search(r"step_7:\S* Do not pad", text) and "run/step_{1-50}:" in text
    assert re.search(r"run/step_50 +pass +0.05 from step_49 +as step_1 ", table)
    assert "run/step_{2-50}: The timings were measured on step_1," in table


def test_only_models_that_fail_or_differ_have_details():
    summary = series(9)
    summary.max_drift = 0.5
    summary.models[1].drift.error = 0
    summary.models[2].conversion.inputs["x"] = AxisChoice(axis=1, reason="another reason")
    failing = summary.models[-1]
    failing.status, failing.cause, failing.drift.error = "fail", "It drifted.", math.inf
    page = as_html(summary)
    assert re.findall(r'id="model-1-(\d+)"', page) == ["3", "9"] and "another reason" in page
    assert "shown for step_8" in page
    assert "0.0e+00" not in re.search(r'data-search="fail run step_9".*?</tr>', page, re.S)[0]
    for text in (">0<", ">∞<", "max_drift: 0.5", "did not pass"):
        assert text in pictures(page)[0]


def test_kinds_of_node_stand_side_by_side():
    summary = series(1)
    summary.series[0].nodes = [
        NodeTimings(
            node=node, model=m.name, job=JOB, points=m.benchmark, recommendation=m.recommendation
        )
        for node, m in (("_$cpu$ <b>", step(1)), ("gpu 队列", step(2, rate=5000, batches=(8, 64))))
    ]
    page = as_html(summary)
    assert "batch 8</th><td>8,000</td><td>40,000</td>" in page
    assert "batch 64</th><td></td><td>320,000</td>" in page and "<b>" not in page
    assert "1: _$cpu$ &lt;b&gt;" in pictures(page)[0]


def test_every_form_says_that_the_last_good_file_stays(tmp_path, capsys):
    summary = series(2)
    kept = LastGood(path="run/latest_batch.onnx", source=Source(path="l", sha256="ab" * 32))
    summary.models.append(
        ModelResult(checkpoint="run", name="latest", status="error", cause="Cut.", last_good=kept)
    )
    junit = ElementTree.fromstring(as_junit(summary))
    for text in (*page_and_table(summary, tmp_path, capsys), junit.find(".//error").get("message")):
        assert "stays, and is from the earlier source (SHA-256 abababababab)" in text
    assert "Drift: 0.002 from step_1." in junit.findtext(".//testcase[2]/system-out")
    assert [line[-4:] for line in csv.reader(io.StringIO(as_csv(summary)))][::2] == [
        ["timings_from", "drift", "drift_from", "last_good"],
        ["", "", "", ""],
        ["step_1", "0.002", "step_1", ""],
    ]
    assert as_csv(summary).endswith(",run/latest_batch.onnx\r\n")


@pytest.mark.parametrize(
    ("earlier", "reason"),
    [
        ([step(1), step(2)], "very same timing"),
        ([step(1, rate=900, batches=(4,))], "no batch size in common"),
        ([step(77, rate=900)], "the baseline has no timing"),
    ],
)
def test_what_the_baseline_cannot_judge_is_named_once(earlier, reason, tmp_path, capsys):
    summary = series(5)
    summary.models.append(ModelResult(checkpoint="run", name="broken", status="error"))
    summary.baseline = "old.json"
    summary.changes, summary.not_compared = baseline.compare(
        Summary(models=earlier), summary.models, summary.series
    )
    assert summary.changes == [] and len(summary.not_compared) == 6
    for text in page_and_table(summary, tmp_path, capsys):
        assert len(re.findall(reason + r".*: run/step_\{1-5\}", text)) == 1
        assert "this run has no timing: run/broken" in text


def test_a_series_is_compared_once_with_any_of_its_models():
    summary = series(5, rate=500, timed=5)
    changes, left = baseline.compare(Summary(models=[step(2)]), summary.models, summary.series)
    assert [(c.name, c.batch, c.slower) for c in changes] == [("step_5", b, True) for b in (1, 8)]
    assert left == [] and changes[0].hardware_differs is None
    assert len(baseline.compare(Summary(models=[step(1)]), [step(9, rate=500)], [])[0]) == 2


def test_a_doubt_about_a_shared_timing_holds_for_all_that_share_it():
    models = [step(1), step(2), step(3, rate=1100)]
    in_turn = ChainResult(checkpoint="run", models=["step_2"], points=step(1, rate=9000).benchmark)
    mark_outpaced(models, [in_turn])
    assert [bool(model.recommendation.unreliable) for model in models] == [True, True, False]
