"""Time is simulated here. Real timings belong to `make benchmark`."""

import contextlib
import fcntl
import functools
import itertools
import logging
import os
from unittest import mock

import numpy as np
import psutil
import pytest
from support import policy
from tuning.fake_comparison import comparing

import rebatch
from rebatch import host
from rebatch.benchmark import contention, eager, points, search, workload
from rebatch.benchmark.comparing import compare
from rebatch.benchmark.exclusive import own_cpus
from rebatch.benchmark.peak import PeakMeter
from rebatch.benchmark.timing import confirmed, measure
from rebatch.pipeline.waiting import Waits
from rebatch.progress import WAITING
from rebatch.results import Point, Timing
from rebatch.runner.runner import Runner
from rebatch.runtime.faults import OutOfMemoryError
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.settings import BenchSettings, RuntimeSettings, VerifySettings

pytestmark = pytest.mark.usefixtures("low_effort")


def simulated(durations, rows=10, budget=2.0, **more):
    now = [0.0]

    def call():
        now[0] += next(durations)

    return measure([call], rows, budget, clock=lambda: now[0], **more), now[0]


def test_a_steady_call_settles_early_and_its_warm_up_is_not_counted():
    timing, spent = simulated(itertools.chain([0.5, 0.5], itertools.repeat(0.001)))
    assert timing.settled and timing.samples >= 100 and spent < 1.5
    assert (timing.rows_per_s, timing.p99_ms) == pytest.approx((10_000, 1))


def test_a_drifting_call_is_marked_when_the_budget_ends():
    timing, spent = simulated(0.001 * 1.01**k for k in itertools.count())
    assert not timing.settled and 2 <= spent < 3


def test_a_timing_ends_early_only_once_it_has_missed_the_deadline():
    late, spent = simulated(itertools.repeat(0.012), give_up_ms=10)
    assert late.settled and late.rows_per_s == pytest.approx(10 / 0.012) and spent < 0.2
    one_late = itertools.chain([0.009] * 9, [0.011], itertools.repeat(0.009))
    met, _ = simulated(one_late, give_up_ms=10)
    assert met.samples >= 100 and met.p99_ms <= 10


def test_a_timing_records_its_wait_for_a_cpu(monkeypatch):
    readings = iter([contention.Reading(0), contention.Reading(1, queued=0.4, own=1, busy=2)])
    monkeypatch.setattr(contention, "read", lambda: next(readings))
    assert simulated(itertools.repeat(0.001))[0].waiting == pytest.approx(0.4)


def test_rare_slow_calls_show_in_p99_only():
    timing, _ = simulated(itertools.cycle([0.001] * 29 + [0.004]))
    assert (timing.p50_ms, timing.p95_ms, timing.p99_ms) == pytest.approx((1, 1, 4))


@pytest.mark.parametrize(
    ("timings", "stands", "taken"),
    [
        ([(5, 40, False), (5, 30, False), (5, 8, True)], 2, 3),  # a stall
        ([(5, 25, False), (5, 60, True), (5, 8, True)], 1, 2),  # settled stands, though worse
        ([(5, 40, False), (5, 8, False), (5, 9, False)], 0, 3),  # luck does not
        ([(5, 40, True), (5, 8, True)], 0, 1),
        ([(5, 8, False), (5, 8, True)], 0, 1),
        ([(15, 21, False), (5, 8, True)], 0, 1),  # an ordinary miss
        ([(30, 40, False), (5, 8, True)], 0, 1),
    ],
)
def test_an_unsettled_miss_by_the_tail_is_timed_again(timings, stands, taken):
    timings = [Timing(p50_ms=p50, p99_ms=p99, settled=settled) for p50, p99, settled in timings]
    left = iter(timings)
    assert confirmed(lambda: next(left), deadline_ms=20) is timings[stands]
    assert len(list(left)) == len(timings) - taken


def linear(batch, fits=10**9):
    if batch > fits:
        return Point(batch=batch, threads=1, status="out of memory")
    ms = 4 + 0.5 * batch
    return Point(batch=batch, threads=1, p99_ms=ms, rows_per_s=1e3 * batch / ms)


@pytest.mark.parametrize(
    ("sizes", "deadline", "largest"), [([1, 8, 64, 256], 20, 32), ([1, 2], 504, 1000), ([64], 6, 4)]
)
def test_the_search_goes_between_and_beyond_the_sizes(sizes, deadline, largest):
    found, _ = search.recommend(map(linear, sizes), linear, deadline)
    assert largest * 15 / 16 <= found.within_deadline.batch <= largest
    assert not found.at_search_limit


def test_the_search_at_its_ends():
    assert search.recommend([linear(8)], linear, 1)[0].within_deadline is None
    assert search.recommend([linear(8)], linear, 1e9)[0].at_search_limit
    found, _ = search.recommend([linear(8)], lambda batch: linear(batch, fits=100), 1e9)
    assert 93 <= found.within_deadline.batch == found.best.batch <= 100


def test_a_batch_that_does_not_fit_is_a_marked_point(tmp_path, monkeypatch):
    source, batched = policy(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    rebatch.convert(source, batched, verify=False)
    monkeypatch.setattr(host, "available_memory", lambda: 10_000)
    monkeypatch.setattr(host, "usable_threads", lambda requested: requested or 2)
    measuring = {"seconds": 0.002, "memory": False, "thread_sweep": True}
    result = rebatch.bench(batched, source, batch_sizes=[2, 4096], benchmark=measuring)
    assert [point.status for point in result.points] == ["ok", "out of memory"]
    assert [(p.threads, p.batch) for p in result.thread_sweep] == [
        (1, 2),
        (1, 4096),
        (2, 2),
        (2, 4096),
    ]


def test_timed_runs_lock_their_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "cpu_folder", lambda cpu: tmp_path / str(cpu))
    monkeypatch.setattr(host, "granted_cpus", lambda: [1])
    for cpu in "01":
        (tmp_path / cpu).mkdir()
    free, taken = (os.open(tmp_path / cpu, os.O_RDONLY) for cpu in "01")
    with own_cpus():
        fcntl.flock(free, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError):
            fcntl.flock(taken, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(taken, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_run_that_waits_for_its_cpus_says_so_first(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(host, "cpu_folder", lambda cpu: tmp_path)
    monkeypatch.setattr(host, "granted_cpus", lambda: [0])
    with own_cpus():
        assert not caplog.messages
    other = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(other, fcntl.LOCK_EX)

    def release(record):
        fcntl.flock(other, fcntl.LOCK_UN)
        return True

    monkeypatch.setattr(logging.getLogger("rebatch"), "filters", [release])
    with own_cpus():
        assert caplog.record_tuples[0] == ("rebatch", logging.WARNING, WAITING)


def test_the_terminal_names_a_waiting_job_once(tmp_path, monkeypatch):
    monkeypatch.setattr(Waits, "_keep_looking", lambda self: None)
    said = []
    waits = Waits(said.append)
    for name in ("waits", "works", "queued"):
        waits.begin(name, "benchmark", tmp_path / name)
    (tmp_path / "waits").write_text(f"12:00 benchmark on n1\n12:01 {WAITING}\n")
    (tmp_path / "works").write_text(f"12:01 {WAITING}\n12:02 batch 1\n")
    waits.look()
    waits.look()
    assert said == [f"waits: {WAITING}"]


def test_each_peak_is_its_own_and_a_failure_does_not_spoil_the_next(tmp_path):
    source, batched = policy(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    rebatch.convert(source, batched, verify=False)
    pair = ModelPair.open(source, batched, VerifySettings())
    row, meter = workload.Workload.of(pair).rows[0], PeakMeter()
    row_bytes = sum(np.asarray(array).nbytes for array in row.values())
    before = psutil.Process().children()

    def peak(batch, model=batched):
        return meter.measure(model, RuntimeSettings(), row, pair.axes, batch).host

    small, large = peak(1), peak(20_000_000 // row_bytes)
    with pytest.raises(OutOfMemoryError):
        peak(1 << 50)
    with pytest.raises(rebatch.SurroundingsError, match=r"gone\.onnx"):
        peak(1, tmp_path / "gone.onnx")
    assert large > small + 19_000_000 and peak(1) == pytest.approx(small, rel=0.05)
    meter.close()
    assert psutil.Process().children() == before


def test_the_gain_is_against_a_loop_over_the_original_and_the_runner_is_timed(
    tmp_path, monkeypatch
):
    """On a simulated clock a row alone takes 1 ms, and a step of the runner 2 ms at any size."""
    source, batched = policy(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    rebatch.convert(source, batched, verify=False)
    now = [0.0]

    def taking(seconds):
        def call(*_):
            now[0] += seconds

        return call

    monkeypatch.setattr(contention, "waiting_fraction", lambda *_: 0.0)
    monkeypatch.setattr(Runner, "step", taking(0.002))
    monkeypatch.setattr(Session, "bind", lambda *_: taking(0.001))
    for timer in (measure, compare):
        monkeypatch.setattr(points, timer.__name__, functools.partial(timer, clock=lambda: now[0]))
    result = rebatch.bench(
        batched, source, batch_sizes=[1, 8], deadline_ms=1, benchmark={"memory": False}
    )
    assert [point.gain for point in result.points] == pytest.approx([0.5, 4])
    assert result.points[1].rows_per_s == pytest.approx(4000)


def test_eager_pytorch_takes_turns_with_the_batch(tmp_path, monkeypatch):
    source, batched = policy(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    rebatch.convert(source, batched, verify=False)
    module = mock.Mock(eager_calls=lambda *_: contextlib.nullcontext(([], 1)))
    monkeypatch.setattr(eager, "compare", comparing({"eager": 3, "batch": 1}.get, waiting=0.5))
    settings, point = BenchSettings(), Point(batch=8)
    timed = workload.Workload.of(ModelPair.open(source, batched, settings))
    assert "busy" in eager.add_eager_rates(module, timed, [point], settings)
    assert point.gain_over_eager == pytest.approx(3)
