"""The shares and tiles that the runner chooses where tuning has not."""

import os

import numpy as np
import onnx_ir as ir
import pytest
from runner.models import RowByRow, assert_close, from_text, observations

import rebatch
from rebatch import host
from rebatch.benchmark.stepping import Stepper
from rebatch.graph import footprint
from rebatch.results import Execution
from rebatch.runtime import dividing
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings
from rebatch.signature.metadata import KEY, Signature

WIDTH = 1 << 16  # a row takes a quarter of a MiB
WIDE = f"m (float[1, {WIDTH}] x) => (float[1, {WIDTH}] y) {{ y = Neg(x) }}"
LARGE = 512


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(host, "usable_threads", lambda requested=None: requested or 2)
    monkeypatch.setattr(host, "core_cache_bytes", lambda: 16 << 20)


@pytest.fixture
def calls(monkeypatch):
    """The threads and the number of rows of each call to onnxruntime."""
    seen, call = [], Session.call

    def recording(session, feed):
        threads = session.raw.get_session_options().intra_op_num_threads
        seen.append((threads, len(next(iter(feed.values())))))
        return call(session, feed)

    monkeypatch.setattr(Session, "call", recording)
    return seen


def wide(rows, width=WIDTH):
    return np.arange(rows * width, dtype=np.float32).reshape(rows, width)


def parts(calls, runner, x):
    calls.clear()
    assert np.array_equal(runner.step({"x": x})["y"], -x)
    return set(calls)


def resigned(path, **changes):
    model = ir.load(path)
    signature = Signature.read(model.metadata_props, path)
    signature.model_copy(update=changes).store(model.metadata_props)
    ir.save(model, path)
    return path


def test_each_step_is_divided_by_its_size_even_once_the_file_is_gone(tmp_path, calls):
    runner = rebatch.load(path := from_text(tmp_path, WIDE), state={})
    path.unlink()
    for rows, expected in [(1, (2, 1)), (LARGE, (1, 32)), (16, (2, 16))]:
        assert parts(calls, runner, wide(rows)) == {expected}


def test_one_thread_takes_tiles(tmp_path, calls):
    runner = rebatch.load(from_text(tmp_path, WIDE), LARGE, threads=1, state={})
    assert parts(calls, runner, wide(LARGE)) == {(1, 32)}


def test_the_tile_follows_an_open_size(tmp_path, calls):
    text = "m (float[1, n] x) => (float[1, n] y) { y = Neg(x) }"
    runner = rebatch.load(from_text(tmp_path, text, axes={"x": 0}), state={})
    assert parts(calls, runner, wide(LARGE, 4)) == {(2, LARGE)}
    assert parts(calls, runner, wide(LARGE)) == {(1, 32)}


def test_large_weights_need_large_tiles():
    def tile(call_seconds):
        return dividing.Division(dividing.Footprint(1e-4, call_seconds, 1 << 20), None, 2, 1).tile()

    assert tile(1e-2) > 1000 > 10 > tile(1e-5)


@pytest.mark.parametrize("case", ["off", "tuned", "unsigned", "large", "axes"])
def test_what_stays_on_the_pool(tmp_path, monkeypatch, calls, case):
    path = from_text(tmp_path, WIDE)
    if case == "tuned":
        resigned(path, execution=Execution(shares=False))
    elif case == "unsigned":
        model = ir.load(path)
        del model.metadata_props[KEY]
        ir.save(model, path)
    elif case == "large":
        monkeypatch.setattr(footprint, "_MOST_BYTES", -1)
    options = {"off": {"shares": False}, "axes": {"axes": {"y": "shared"}}}.get(case, {})
    assert parts(calls, rebatch.load(path, state={}, **options), wide(LARGE)) == {(2, LARGE)}


def test_seeded_draws_are_repeatable(tmp_path, calls):
    path = from_text(tmp_path, WIDE.replace("Neg", "RandomUniformLike<seed = 1.0>"))
    calls.clear()
    first, second = (rebatch.load(path, state={}).step({"x": wide(LARGE)})["y"] for _ in range(2))
    assert np.array_equal(first, second)
    assert set(calls) == {(2, LARGE)}


def test_states_go_on_in_chosen_shares(lstm, monkeypatch, calls):
    monkeypatch.setattr(dividing.Division, "fewest_rows", lambda *_: 2)
    runner, alone = rebatch.load(lstm[1], 6), RowByRow(lstm[0], 6)
    for step in range(3):
        obs = observations(6, seed=step)
        assert_close(runner.step({"obs": obs})["action"], alone.step(obs))
    assert (1, 3) in calls


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_steps_in_shares(tmp_path, calls):
    runner, x = rebatch.load(from_text(tmp_path, WIDE), state={}), wide(LARGE)
    runner.step({"x": x})
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = parts(calls, runner, x) != {(1, 32)}
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_the_benchmark_divides_as_the_runner_does(tmp_path, calls):
    stepper = Stepper(from_text(tmp_path, WIDE), RuntimeSettings(), {}, alone=True)
    stepper.step({"x": wide(1)}, 1)
    calls.clear()
    stepper.step({"x": wide(LARGE)}, LARGE)
    assert set(calls) == {(1, 32)}


def test_verification_runs_a_plain_file_in_shares(tmp_path):
    path = from_text(tmp_path, "m (float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }")
    assert rebatch.verify(tmp_path / "m.onnx", path).passed
    resigned(path, outputs={"y": "shared"})  # the runner would return one share's rows
    assert not rebatch.verify(tmp_path / "m.onnx", path).passed
