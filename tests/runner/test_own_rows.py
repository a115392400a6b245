"""Rows start, pause and end on their own, and a runner can be copied."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from runner.models import RowByRow, assert_close, converted, from_text, observations
from runner.models import lstm as write_lstm

import rebatch
from rebatch.runner import groups, moving
from rebatch.runtime.gpu_tensor import GpuTensor

CACHE = """m (float[1, 4] x, float[2, 1, time, 4] past, float[1, 4] sum_in)
    => (float[1, 4] y, float[2, 1, more, 4] present, float[1, 4] sum_out) {
    shape = Constant<value_ints = [2, 1, 1, 4]>()  both = Expand(x, shape)
    present = Concat<axis = 2>(past, both)  sum_out = Add(sum_in, x)
    mean = ReduceMean<axes = [0, 2], keepdims = 0>(present)  y = Add(mean, sum_out) }"""


@pytest.fixture(params=["cpu", "torch", "openvino", "cuda"])
def provider(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


def copied(runner):
    return pickle.loads(pickle.dumps(copy.deepcopy(runner)))


def test_each_row_has_its_own_history_whatever_is_stepped_reset_or_copied(tmp_path, provider):
    runner, rng = rebatch.load(from_text(tmp_path, CACHE), 7, provider, 1), np.random.default_rng(0)
    seen = [[] for _ in range(7)]
    for step in range(60):
        rows = rng.permutation(7)[: rng.integers(8)] if step % 3 else None
        chosen = range(7) if rows is None else rows
        x = observations(len(chosen), step)
        for row, values in zip(chosen, x, strict=True):
            seen[row].append(values)
        want = [np.mean(seen[row], 0) + np.sum(seen[row], 0) for row in chosen]
        assert_close(runner.step({"x": x}, rows=rows)["y"], np.reshape(want, (-1, 4)))
        if step % 4 == 3:
            runner.reset(mask=(mask := rng.random(7) < 0.3))
            seen = [[] if is_reset else own for own, is_reset in zip(seen, mask, strict=True)]
        if step % 25 == 24:
            runner, old = copied(runner), runner
            old.reset()


@pytest.mark.parametrize("rows", [[3, 0], [-2, 0], np.array([[3], [0]]), np.arange(5) % 3 == 0])
def test_some_rows_step_and_the_others_keep_their_states(lstm, rows):
    runner, alone = rebatch.load(lstm[1], 5), RowByRow(lstm[0], 5)
    order = [0, 3] if np.size(rows) == 5 else [3, 0]
    runner.step({"obs": observations(5)}), alone.step(observations(5))
    before, states = runner.state, list(alone.states)
    action = runner.step({"obs": observations(5, 1)[order]}, rows=rows)["action"]
    assert_close(action, alone.step(observations(5, 1))[order])
    np.testing.assert_array_equal(runner.state["h_in"][:, 1:3], before["h_in"][:, 1:3])
    alone.states = [alone.states[k] if k in order else states[k] for k in range(5)]
    assert_close(runner.step({"obs": observations(5, 2)})["action"], alone.step(observations(5, 2)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([1, 1], "name a row twice"),
        ([1, -4], "name a row twice"),
        ([0, 5], "no row 5 to step"),
        ([0, 1, 2], "has 2 rows, and `rows` chooses 3"),
        ([0.0, 1.0], "float64"),
        ([True, True], "one boolean for each of the 5 rows"),
        ({0, 1}, "no order"),
    ],
)
def test_wrong_rows_are_refused(lstm, rows, message):
    with pytest.raises(rebatch.UsageError, match=message):
        rebatch.load(lstm[1], 5).step({"obs": observations(2)}, rows=rows)


def test_a_shared_state_cannot_advance_for_some_rows(tmp_path):
    text = """m (float[1, 4] x, float[1] t_in) => (float[1, 4] y, float[1] t_out) {
        y = Add(x, t_in)  one = Constant<value_float = 1.0>()  t_out = Add(t_in, one) }"""
    runner = rebatch.load(from_text(tmp_path, text, axes={"t_in": "shared"}), 3)
    with pytest.raises(rebatch.UsageError, match="all rows share the state 't_in'"):
        runner.step({"x": observations(1)}, rows=[1])
    assert runner.state["t_in"] == 0


def test_only_the_rows_that_step_are_copied(lstm, monkeypatch):
    runner, moved, copy_rows = rebatch.load(lstm[1], 1000), [], moving.copy_rows

    def counting(target, axis, part):
        moved.append(len(part.rows))
        copy_rows(target, axis, part)

    for module in (moving, groups):
        monkeypatch.setattr(module, "copy_rows", counting)
    for _ in range(2):
        runner.step({"obs": observations(3)}, rows=[5, 900, 7])
        runner.step({"obs": observations(1000)})
    assert moved == [3] * 8  # two states, there and back


def test_an_output_that_grows_with_the_cache_is_refused_and_no_row_advances(tmp_path):
    text = """m (float[1, 1] x, float[1, time] past) => (float[1, more] y, float[1, more] present) {
        present = Concat<axis = 1>(past, x)  y = Neg(present) }"""
    runner = rebatch.load(from_text(tmp_path, text, state={"present": "past"}), 2)
    runner.step({"x": [[1.0]]}, rows=[0])
    with pytest.raises(rebatch.UsageError, match="the output 'y' differs with them"):
        runner.step({"x": [[2.0], [3.0]]})
    with pytest.raises(rebatch.UsageError, match="states differ in length"):
        _ = runner.state
    assert runner.step({"x": [[4.0]]}, rows=[1])["y"].tolist() == [[-4]]
    assert runner.state["past"].tolist() == [[1], [4]]


def test_a_window_of_open_length_does_not_start_empty(tmp_path):
    text = """m (float[1, 1] x, float[1, time] past) => (float[1, 1] y, float[1, time] present) {
        kept = Slice(past, one, end, one)  present = Concat<axis = 1>(kept, x)
        y = ReduceMean<axes = [1]>(present) }"""
    path = from_text(tmp_path, text, {"one": np.array([1]), "end": np.array([1 << 40])})
    with pytest.raises(rebatch.UsageError, match="'past' has an open size"):
        rebatch.load(path, 1).step({"x": [[1.0]]})


def test_a_copy_needs_no_file_and_works_in_a_spawned_process(tmp_path):
    path = converted(write_lstm(tmp_path / "m.onnx"), external_data="single")
    runner = rebatch.load(path, 3, threads=1, initial_state={"h_in": np.ones((1, 1, 6), "f")})
    runner.step(feed := {"obs": observations(3)})
    runner.state["c_in"][:, 1] = 2
    for file in tmp_path.iterdir():
        file.unlink()
    other = copy.deepcopy(runner)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        spawned = pool.submit(other.step, feed).result()["action"]
    np.testing.assert_array_equal(spawned, runner.step(feed)["action"])
    np.testing.assert_array_equal(spawned, other.step(feed)["action"])
    other.reset()
    assert (other.state["h_in"] == 1).all() and (runner.state["h_in"] != 1).all()


def test_a_file_that_was_overwritten_is_not_copied(tmp_path):
    runner = rebatch.load(path := converted(write_lstm(tmp_path / "m.onnx")))
    path.write_bytes(b"another model")
    with pytest.raises(rebatch.UsageError, match="has changed since it was loaded"):
        copy.deepcopy(runner)


def test_rows_are_copied_on_a_gpu_by_their_addresses():
    class Memory:
        def copy(self, destination, source, size):
            memory[destination : destination + size] = memory[source : source + size]

    def tensor(address, shape):
        made = object.__new__(GpuTensor)
        vars(made).update(gpu=Memory(), address=address, shape=shape, dtype=np.dtype("f"))
        return made

    source, rows, places = observations(10).reshape(2, 5, 4), [3, 4, 0], [0, 1, 2]
    memory = bytearray(source.tobytes() + bytes(96))
    tensor(160, (2, 3, 4)).copy_rows(1, tensor(0, source.shape), np.array(rows), np.array(places))
    assert memory[160:] == source[:, rows].tobytes()
