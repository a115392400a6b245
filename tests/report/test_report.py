import base64
import csv
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from rebatch import UsageError
from rebatch.report import baseline
from rebatch.report.write import write_reports
from rebatch.results import (
    Accepted,
    BudgetCheck,
    Job,
    Mismatch,
    ModelResult,
    Point,
    Recommendation,
    SizeCheck,
    Source,
    Summary,
    Tuning,
    Variant,
    Verification,
)

ODD_NAME = '=1+1,"<img src=x onerror=document.title=1>&\x07'


def timed(checkpoint="a", name="policy", rate=1000.0, cpu="CPU one"):
    points = [
        Point(
            batch=b,
            threads=2,
            rows_per_s=rate * b,
            loop_rows_per_s=rate,
            gain=b,
            p50_ms=1,
            p99_ms=2,
            settled=b > 1,
        )
        for b in (1, 8)
    ]
    job = Job(
        stage="benchmark",
        host="n1",
        cpu_model=cpu,
        job_id="7.pbs",
        cpus_granted=2,
        threads=2,
        providers=["cpu"],
        versions={},
    )
    return ModelResult(
        checkpoint=checkpoint,
        name=name,
        threads=2,
        source=Source(path="m.onnx"),
        jobs=[job],
        benchmark=[*points, Point(batch=4096, threads=2, status="out of memory")],
        verification=Verification(sizes=[SizeCheck(batch=8, rows=8)]),
        recommendation=Recommendation(deadline_ms=20, best=points[1], within_deadline=points[1]),
    )


def failed(name):
    mismatch = Mismatch(
        cause=name, replay="rebatch verify a b --replay rows.npz", error=float("inf")
    )
    return ModelResult(
        checkpoint=name,
        name=name,
        status="fail",
        cause=name,
        source=Source(path=name),
        verification=Verification(mismatch=mismatch),
    )


def test_names_stay_text_in_the_tables(tmp_path):
    write_reports(Summary(models=[timed(), failed(ODD_NAME)]), tmp_path)
    shown = ODD_NAME.replace("\x07", "\\x07")
    rows = list(csv.DictReader((tmp_path / "summary.csv").read_text().splitlines()))
    assert [(row["batch"], row["rows_per_s"]) for row in rows] == [
        ("1", "1000.0"),
        ("8", "8000.0"),
        ("4096", ""),
        ("", ""),
    ]
    assert rows[-1]["name"] == f"'{shown}"
    case = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")[1]
    assert (case.get("name"), case.find("failure").get("message")) == (shown, shown)
    strict = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert strict["models"][1]["name"] == ODD_NAME
    assert baseline.read(tmp_path / "summary.json").models == [timed(), failed(ODD_NAME)]


def test_only_slowdowns_beyond_the_noise_are_flagged():
    earlier = Summary(models=[timed("old")])
    assert [c.slower for c in baseline.compare(earlier, [timed(rate=950)], [])[0]] == [False, False]
    changes, _ = baseline.compare(earlier, [timed(rate=500, cpu="CPU two")], [])
    assert [change.slower for change in changes] == [True, True]
    assert "CPU one" in changes[0].hardware_differs and "CPU two" in changes[0].hardware_differs


def test_a_baseline_needs_only_the_promised_fields(tmp_path):
    point = {"batch": 8, "rows_per_s": 9e4, "loop_rows_per_s": 1.0, "p99_ms": 1.0}
    model = {
        "checkpoint": "a",
        "name": "policy",
        "status": "pass",
        "threads": 2,
        "benchmark": [point],
    }
    (tmp_path / "s.json").write_text(json.dumps({"schema": 1, "models": [model]}))
    assert baseline.compare(baseline.read(tmp_path / "s.json"), [timed()], [])[0][0].slower
    (tmp_path / "s.json").write_text("{}")
    with pytest.raises(UsageError, match=r"not a summary\.json"):
        baseline.read(tmp_path / "s.json")


def test_the_page_in_a_browser(tmp_path):
    models = [
        timed("a"),
        timed("b", rate=400),
        *(failed(f"broken {k}") for k in range(197)),
        failed(ODD_NAME),
    ]
    changes, _ = baseline.compare(Summary(models=[timed(cpu="CPU zero")]), models, [])
    write_reports(
        Summary(models=models, deadline_ms=20, baseline="old.json", changes=changes), tmp_path
    )
    browser = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    assert browser, "This test needs Chromium on the PATH."
    with sync_playwright() as playwright:
        page = (
            playwright.chromium.launch(executable_path=browser).new_context(offline=True).new_page()
        )
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.goto((tmp_path / "report.html").as_uri())
        assert page.title() == "rebatch: 2 of 200 models passed"
        assert page.locator("#verdicts tbody tr").first.inner_text().startswith("fail")
        assert ODD_NAME[:-1] in page.locator("#verdicts").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for phrase in (
            "The hardware differs",
            "policy, in 2 checkpoints",
            "--replay rows.npz",
            "-60 %",
        ):
            assert phrase in page.inner_text("body")
        page.fill("#filter", "policy")
        assert page.locator("#verdicts tbody tr:visible").count() == 2
        page.locator("#verdicts a:visible").first.click()
        chart = page.locator("details.model:target img")
        chart.wait_for()
        assert chart.evaluate("image => image.naturalWidth") > 600
        assert "7.pbs" in page.inner_text("details.model:target")
    assert not errors and [url for url in requests if not url.startswith(("file:", "data:"))] == []


def test_the_page_gives_the_size_and_fraction_of_accepted_flips(tmp_path):
    model = timed()
    model.verification.boundary_flips = 5
    model.verification.flipped = Accepted(rows=2, max_abs_diff=0.09, output="<y>")
    write_reports(Summary(models=[model]), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "in 2 of 8 compared rows (25%)" in page
    assert "&lt;y&gt;&#39; by up to 9.0e-02" in page


def test_every_form_of_the_report_gives_both_verdicts_of_a_budget(tmp_path):
    model = timed()
    model.verification.budget = BudgetCheck(
        max_error=0.05, within_budget=True, independent=True, error=0.04, worst_error=0.07, rows=600
    )
    variants = [
        Variant(name="plain", rows_per_s=100, error=0, within_budget=True),
        Variant(name="$int8$", rows_per_s=300, error=0.04, within_budget=True),
        Variant(name="all int8", rows_per_s=400, error=float("inf"), within_budget=False),
    ]
    model.tuning = Tuning(batch=8, threads=2, kept="$int8$", variants=variants)
    write_reports(Summary(models=[model, timed("exact")]), tmp_path)
    page, junit = ((tmp_path / name).read_text() for name in ("report.html", "junit.xml"))
    for text in (page, junit):
        assert "Within the budget: yes. On 600 generated rows" in text
        assert "the worst has 0.07" in text and "Rows are independent: yes" in text
    chart = base64.b64decode(re.search(r'base64,([^"]+)" alt="Speed', page)[1]).decode()
    assert "kept: $int8$" in chart and "budget: 0.05" in chart
    rows = list(csv.DictReader((tmp_path / "summary.csv").read_text().splitlines()))
    assert [(row["error"], row["independent"]) for row in rows[::3]] == [("0.04", "True"), ("", "")]
