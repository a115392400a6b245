"""Advice from a busy machine is corrected or marked. All timings and counters are made up."""

import csv
import io
import itertools
from xml.etree import ElementTree

import pytest

from rebatch.api.outpaced import mark_outpaced
from rebatch.benchmark import contention
from rebatch.benchmark.contention import Reading
from rebatch.benchmark.search import advise
from rebatch.report import baseline, outcome, terminal
from rebatch.report.page import as_html
from rebatch.report.tables import as_csv, as_junit
from rebatch.results import (
    Benchmark,
    ChainResult,
    ModelResult,
    Point,
    Recommendation,
    Summary,
    Tuning,
)

SIZES = (1, 8, 64, 256)


def point(batch, slowed=1.0, **changes):
    """On an idle machine, a batch of 1,950 takes 20 ms."""
    ms = (0.5 + 0.01 * batch) * slowed
    figures = {"p50_ms": ms, "p99_ms": ms, "rows_per_s": 1e3 * batch / ms, "settled": True}
    return Point(batch=batch, threads=2, loop_rows_per_s=500, **figures | changes)


@pytest.mark.parametrize(
    ("after", "fraction"),
    [
        (Reading(now=1, queued=0.01, own=2, busy=2), 0),
        (Reading(now=1, queued=0.6, own=1.3, busy=2), 0.6),
        (Reading(now=1, queued=0.6, own=1.3, busy=1.3), 0),  # its threads waited for each other
        (Reading(now=1, own=1, busy=2), 0),  # a neighbour ran on a spare CPU
        (Reading(now=1, own=1.5, busy=1.5, stolen=0.51), 0.25),
        (Reading(now=0.05, own=0.05, busy=0.05, stolen=0.01), 0),  # one step of the counter
        (Reading(now=1), 0),
    ],
)
def test_the_fraction_of_time_spent_waiting(after, fraction):
    assert contention.waiting_fraction(Reading(now=0), after) == pytest.approx(fraction)


def test_the_threads_waiting_times_are_read_from_the_kernel(tmp_path, monkeypatch):
    for thread, nanoseconds in (("7", 250_000_000), ("8", 500_000_000)):
        (tmp_path / thread).mkdir()
        (tmp_path / thread / "schedstat").write_text(f"9000000000 {nanoseconds} 12\n")
    monkeypatch.setattr(contention, "_THREADS", tmp_path)
    assert contention.read().queued == 0.75


def test_an_idle_machine_needs_few_timings_and_no_repeat():
    asked = []
    advice, _ = advise(map(point, SIZES), lambda b: asked.append(b) or point(b), 20, {})
    assert advice.unreliable is None and 1950 * 15 / 16 <= advice.within_deadline.batch <= 1950
    assert len(asked) == len(set(asked)) <= 5


@pytest.mark.parametrize(
    "disturbance", [{"slowed": 40, "waiting": 0.6}, {"p99_ms": 30}], ids=["busy", "stalls"]
)
def test_a_disturbance_that_passes_leaves_the_right_advice(disturbance):
    first = [point(1), *(point(batch, **disturbance) for batch in SIZES[1:])]
    advice, points = advise(first, point, 20, {})
    assert advice.unreliable is None and 1950 * 15 / 16 <= advice.within_deadline.batch <= 1950
    assert [points[batch] for batch in SIZES] == [point(batch) for batch in SIZES]


@pytest.mark.parametrize(
    ("disturbance", "reason"),
    [
        ({"waiting": 0.6}, "the machine was busy, and batch 8 waited for a CPU 60% of the time"),
        ({"slowed": 4}, "batch 8 took longer than batch 64 (p50 2.32 ms against 1.14 ms)"),
        ({"p99_ms": 30}, "batch 8 took longer than batch 64 (p99 30 ms against 1.14 ms)"),
    ],
)
def test_a_doubt_that_stays_marks_the_advice(disturbance, reason):
    asked = []

    def time_batch(batch):
        asked.append(batch)
        return point(batch, **disturbance if batch == 8 else {})

    advice, _ = advise([time_batch(batch) for batch in SIZES], time_batch, 20, {})
    assert advice.unreliable == reason and asked.count(8) == 4


def test_a_deadline_that_only_stalls_miss_marks_the_advice():
    def stalling(batch):
        return point(batch, **{"p99_ms": 30} if batch > 5 else {})

    advice, _ = advise(map(stalling, SIZES), stalling, 20, {})
    assert advice.within_deadline.batch == 5 and "only through stalls" in advice.unreliable


def test_a_machine_that_stays_busy_is_not_timed_all_over_again():
    asked, waiting = [], itertools.count(0.5, 0.01)

    def time_batch(batch):
        asked.append(batch)
        return point(batch, waiting=next(waiting))

    advice, points = advise([time_batch(batch) for batch in SIZES], time_batch, 20, {})
    assert "busy" in advice.unreliable and len(asked) == len(points) + 4


def test_models_in_turn_cannot_beat_one_of_them_alone():
    slow, usual = ([point(batch, slowed) for batch in (*SIZES, 4096)] for slowed in (2, 0.9))
    assert advise(map(point, SIZES), point, 20, {"encoder": usual})[0].unreliable is None
    advice, points = advise(map(point, SIZES), point, 20, {"decoder": usual, "encoder": slow})
    assert "encoder alone only 980" in advice.unreliable
    models = [model("encoder", None, slow), model("decoder", None, usual)]
    pair = ChainResult(checkpoint="a", models=["encoder", "decoder"], points=[*points.values()])
    mark_outpaced(models, [pair])
    assert [each.recommendation.unreliable for each in models] == [advice.unreliable, None]


def model(name, reason, points=None):
    points = points or [point(8)]
    advice = Recommendation(
        deadline_ms=20, best=points[0], within_deadline=points[0], unreliable=reason
    )
    return ModelResult(checkpoint="a", name=name, benchmark=points, recommendation=advice)


def test_every_report_gives_the_reason(capsys):
    models = [model("shaky", "cause <1>"), model("sound", None), model("old", None)]
    reasons = {"shaky": None, "sound": None, "old": "cause 3"}
    earlier = Summary(models=[model(*each, [point(8, 1.01)]) for each in reasons.items()])
    advice = model("", "cause 2").recommendation
    summary = Summary(
        models=models,
        checkpoints=[ChainResult(checkpoint="a", models=["x", "y"], recommendation=advice)],
        baseline="earlier.json",
        changes=baseline.compare(earlier, models, [])[0],
    )
    assert [change.unreliable for change in summary.changes] == [
        "in this run, cause <1>",
        None,
        "in the baseline, cause 3",
    ]
    page = as_html(summary)
    assert "sizes are unreliable: cause &lt;1&gt;." in page and "unreliable: cause 2." in page
    assert "a/old is unreliable: in the baseline, cause 3." in page
    lines = csv.DictReader(io.StringIO(as_csv(summary)))
    assert [line["unreliable"] for line in lines] == ["cause <1>", "", ""]
    (suite,) = ElementTree.fromstring(as_junit(summary))
    shaky, sound, _ = (case.findtext("system-out") for case in suite.iter("testcase"))
    assert "cause <1>" in shaky and sound is None and "cause 2" in suite.findtext("system-out")
    terminal.show_benchmark(Benchmark(loop=point(1), recommendation=advice))
    assert "unreliable: cause 2." in capsys.readouterr().out


def test_every_report_marks_unreliable_tuning(tmp_path, capsys):
    shaky = model("shaky", None)
    shaky.tuning = Tuning(batch=8, threads=1, kept="plain", variants=[], unreliable="cause 4")
    summary, warning = Summary(models=[shaky]), "gains are unreliable: cause 4."
    assert warning in as_html(summary) and warning in as_junit(summary)
    (line,) = csv.DictReader(io.StringIO(as_csv(summary)))
    assert line["unreliable"] == "in tuning, cause 4"
    terminal.show_tuning(shaky.tuning)
    outcome.show_outcome(summary, tmp_path, {}, {})
    assert capsys.readouterr().out.count(warning) == 2
