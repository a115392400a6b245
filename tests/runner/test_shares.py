import gc
import os
import threading

import numpy as np
import onnx_ir as ir
import pytest
from runner.models import RowByRow, assert_close, from_text, observations
from support import write_model

import rebatch
from rebatch import host
from rebatch.benchmark.stepping import Stepper
from rebatch.results import Execution
from rebatch.runtime.session import Session
from rebatch.runtime.workers import Workers
from rebatch.settings import RuntimeSettings
from rebatch.signature.metadata import Signature

NEGATE = "m (float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }"


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(host, "usable_threads", lambda requested=None: requested or 3)


@pytest.fixture
def calls(monkeypatch):
    """The session and the number of rows of each call to onnxruntime."""
    seen, call = [], Session.call

    def recording(session, feed):
        seen.append((session, len(next(iter(feed.values())))))
        return call(session, feed)

    monkeypatch.setattr(Session, "call", recording)
    return seen


def asking_for_shares(path, tile=None, provider="cpu", **changes):
    model = ir.load(path)
    signature = Signature.read(model.metadata_props, path).model_copy(update=changes)
    signature.execution = Execution(provider=provider, shares=True, tile=tile)
    signature.store(model.metadata_props)
    ir.save(model, path)
    return path


def assert_same_as_whole(path, feed, **options):
    got = rebatch.load(path, **options).step(feed)
    want = rebatch.load(path, shares=False, **options).step(feed)
    assert list(got) == list(want)
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], strict=True)
    return got


@pytest.mark.parametrize(
    ("rows", "tile", "shares", "parts"),
    [
        (10, None, None, [3, 3, 4]),
        (10, 2, None, [1, 1, 2, 2, 2, 2]),
        (2, None, None, [1, 1]),
        (1, 4, None, [1]),
        (10, 2, False, [10]),
    ],
)
def test_one_session_gets_the_parts_that_the_file_asks_for(
    tmp_path, calls, rows, tile, shares, parts
):
    runner = rebatch.load(asking_for_shares(from_text(tmp_path, NEGATE), tile), shares=shares)
    calls.clear()
    assert_close(runner.step({"x": observations(rows)})["y"], -observations(rows))
    assert sorted(size for _, size in calls) == parts
    (session,) = {session for session, _ in calls}
    assert session.raw.get_session_options().intra_op_num_threads == (3 if shares is False else 1)


def test_the_benchmark_times_shares(tmp_path, calls):
    path = asking_for_shares(from_text(tmp_path, NEGATE))
    calls.clear()
    Stepper(path, RuntimeSettings(), {}, alone=True).step({"x": observations(6)}, 6)
    assert [size for _, size in calls] == [2, 2, 2]


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
@pytest.mark.parametrize(("rows", "tile"), [(0, None), (2, None), (7, None), (50, 3)])
def test_any_axes_and_shared_tensors(tmp_path, provider, rows, tile):
    if provider == "openvino":
        pytest.importorskip("openvino")
    text = """m (float[1, 4] x, float[2, 1, 4] past, float step, float gain) =>
                (float[2, 1, 4] joined, float later, float doubled) {
        scaled = Add(x, gain)  joined = Add(past, scaled)
        later = Neg(step)  doubled = Add(gain, gain)
    }"""
    path = asking_for_shares(from_text(tmp_path, text, axes={"gain": "shared"}), tile, provider)
    x = observations(rows)
    feed = {"x": x, "past": np.stack([x * 2, x * 3]), "step": x[:, 0], "gain": np.float32(2)}
    got = assert_same_as_whole(path, feed, provider=provider, state={})
    assert_close(got["joined"], feed["past"] + x + 2)
    assert got["doubled"] == 4


def test_states_go_on_and_are_reset_in_forced_shares(lstm):
    runner, alone = rebatch.load(lstm[1], 5, shares=True), RowByRow(lstm[0], 5)
    for step in range(4):
        obs = observations(5, seed=step)
        assert_close(runner.step({"obs": obs})["action"], alone.step(obs))
        runner.reset([step])
        alone.reset([step])


def test_padded_outputs_are_padded_to_the_longest_row_of_all_shares(tmp_path):
    text = """m (float[1, 4] x) => (int64[2, n] found) {
        zero = Constant<value = float {0}>()  positive = Greater(x, zero)  found = NonZero(positive)
    }"""
    path = asking_for_shares(from_text(tmp_path, text, pad_ragged=True), tile=1)
    x = np.float32([[1, 0, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1], [0, 0, 1, 1]])
    assert assert_same_as_whole(path, {"x": x})["found"].shape == (4, 2, 3)


def test_strings_and_lists_of_maps_are_joined(tmp_path):
    text = """m (float[1, 2] x, string[1] word) => (seq(map(int64, float)) scores, string[1] same) {
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(x)  same = Identity(word)
    }"""
    feed = {"x": observations(5)[:, :2], "word": np.array(list("abcde"), object)}
    got = rebatch.load(from_text(tmp_path, text), shares=True, state={}).step(feed)
    assert got["scores"] == [{3: first, 5: second} for first, second in feed["x"]]
    assert got["same"].tolist() == list("abcde")


def test_a_row_that_fails_in_any_share_fails_the_step_and_not_the_next(tmp_path):
    text = "m (int64[1] k) => (float[1] y) { y = Gather(table, k) }"
    runner = rebatch.load(from_text(tmp_path, text, {"table": np.float32([5, 6])}), shares=True)
    for bad in range(3):
        with pytest.raises(rebatch.ModelError, match="out of data bounds"):
            runner.step({"k": np.eye(3, dtype=np.int64)[bad] * 9})
        assert runner.step({"k": np.array([1, 0, 1])})["y"].tolist() == [6, 5, 6]


def test_an_output_without_the_named_axis_is_refused(tmp_path):
    runner = rebatch.load(from_text(tmp_path, NEGATE), shares=True, axes={"y": 1})
    with pytest.raises(rebatch.ModelError, match=r"'y' has the shape.*shares=False"):
        runner.step({"x": observations(6)})


def test_the_threads_end_with_the_runner_even_after_an_error(tmp_path):
    before = set(threading.enumerate())
    runner = rebatch.load(from_text(tmp_path, NEGATE), shares=True, axes={"y": 1})
    with pytest.raises(rebatch.ModelError):
        runner.step({"x": observations(6)})
    started = set(threading.enumerate()) - before
    assert len(started) == 2
    del runner
    for thread in started:
        for _ in range(100):
            gc.collect()
            thread.join(0.05)
            if not thread.is_alive():
                break
        assert not thread.is_alive()


def test_tasks_run_at_once_and_another_threads_error_reaches_the_caller():
    barrier, caller = threading.Barrier(3, timeout=30), threading.current_thread()

    def task(_):
        barrier.wait()
        if threading.current_thread() is not caller:
            raise IndexError("in a worker")

    with pytest.raises(IndexError, match="in a worker"):
        Workers(3).run(task, 3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_gets_threads_of_its_own():
    workers = Workers(2)
    workers.run(lambda _: None, 2)
    if (child := os.fork()) == 0:
        barrier = threading.Barrier(2, timeout=30)
        try:
            workers.run(lambda _: barrier.wait(), 2)
        finally:
            os._exit(barrier.broken)
    assert os.waitpid(child, 0)[1] == 0


def test_verification_runs_the_shares(tmp_path):
    path = asking_for_shares(from_text(tmp_path, NEGATE), tile=2)
    assert rebatch.verify(tmp_path / "m.onnx", path).passed
    asking_for_shares(path, outputs={"y": "shared"})  # the runner would return one share's rows
    assert not rebatch.verify(tmp_path / "m.onnx", path).passed


def test_shares_of_one_row_do_not_hide_rows_that_mix(tmp_path):
    text = "m (float[{0}, 4] x) => (float[{0}, 4] y) {{ y = Softmax<axis = 0>(x) }}"
    converted = from_text(tmp_path, text.format(1))
    mixing = ir.load(write_model(tmp_path / "mixing.onnx", text.format("batch")))
    mixing.metadata_props.update(ir.load(converted).metadata_props)
    ir.save(mixing, converted)
    assert not rebatch.verify(tmp_path / "m.onnx", asking_for_shares(converted, tile=1)).passed
