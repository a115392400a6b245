import pickle

import numpy as np
import onnx
import pytest
import torch
from runner.models import ZERO, RowByRow, assert_close, from_text, observations

import rebatch

COUNTER = """count (float[1, 4] obs, float t_in) => (float[1, 4] y, float t_out) {
    y = Add(obs, t_in)  one = Constant<value_float = 1.0>()  t_out = Add(t_in, one) }"""
CACHE = """cache (float[1, 1] x, float[1, time] past)
    => (float[1, 1] total, float[1, more] present) {
    present = Concat<axis = 1>(past, x)  total = ReduceMax<axes = [1]>(present) }"""


@pytest.mark.parametrize(
    ("rows", "numbers"),
    [
        (np.array([True, False, False, True, False]), [0, 3]),
        (np.array([[False], [True], [False], [False], [False]]), [1]),
        ([4, -3], [4, 2]),
        ({1, 2}, [1, 2]),
        (3, [3]),
        ([], []),
        (None, range(5)),
    ],
)
def test_a_rollout_with_resets_equals_each_row_alone(lstm, provider, rows, numbers):
    policy, alone = rebatch.load(lstm[1], 5, provider), RowByRow(lstm[0], 5)
    history = []
    for step in range(6):
        obs = observations(5, step)
        history.append((policy.step({"obs": obs}), alone.step(obs)))
        if step % 2:
            policy.reset(rows)
            alone.reset(numbers)
    for outputs, want in history:  # compared last, so that an overwritten result shows
        assert list(outputs) == ["action"]
        assert_close(outputs["action"], want)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([5], "no row 5"),
        (np.ones(4, bool), "each of the 5 rows"),
        (np.array([0, 1, 0, 0, 1]), "a mask or row numbers"),
        ([0.5], "Give whole numbers"),
    ],
)
def test_unclear_rows_are_not_reset(lstm, rows, message):
    with pytest.raises(rebatch.UsageError, match=message):
        rebatch.load(lstm[1], 5).reset(rows)


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("done", [0, 1])
def test_integers_that_could_be_a_mask_are_refused_at_every_batch_size(lstm, batch, done):
    policy = rebatch.load(lstm[1], batch)
    policy.step({"obs": observations(batch)})
    with pytest.raises(rebatch.UsageError, match=r"mask=.*rows="):
        policy.reset(np.full(batch, done))
    assert policy.state["h_in"].all()


@pytest.mark.parametrize(
    ("keywords", "reset"),
    [
        ({"mask": np.array([0, 0])}, []),
        ({"mask": np.array([[0], [2]], np.uint8)}, [1]),
        ({"mask": [0.5, 0.0]}, [0]),
        ({"mask": torch.tensor([0, 1])}, [1]),
        ({"mask": torch.tensor([[1], [0]], dtype=torch.bfloat16)}, [0]),
        ({"rows": np.array([0, 0])}, [0]),
        ({"rows": torch.tensor([0, 1])}, [0, 1]),
        ({"rows": []}, []),
    ],
)
def test_a_keyword_says_whether_values_are_a_mask_or_row_numbers(lstm, provider, keywords, reset):
    policy = rebatch.load(lstm[1], 2, provider)
    policy.step({"obs": observations(2)})
    policy.reset(**keywords)
    assert np.flatnonzero(~policy.state["h_in"][0].any(axis=1)).tolist() == reset


def test_a_mask_and_row_numbers_together_are_refused(lstm):
    with pytest.raises(rebatch.UsageError, match="in one way"):
        rebatch.load(lstm[1], 2).reset(mask=[0, 1], rows=[0])


def test_a_reset_returns_to_the_initial_state(lstm, provider):
    start = ZERO + 0.5
    policy = rebatch.load(lstm[1], 3, provider, initial_state={"h_in": start})
    alone, obs = RowByRow(lstm[0], 3, start), observations(3)
    for _ in range(3):
        assert_close(policy.step({"obs": obs})["action"], alone.step(obs))
        policy.reset([1])
        alone.reset([1])


def test_a_saved_state_restores_the_rollout(lstm, provider):
    policy, feed = rebatch.load(lstm[1], 3, provider), {"obs": observations(3)}
    policy.step(feed)
    saved = policy.state
    first = policy.step(feed)["action"]
    policy.reset([0])
    assert not np.allclose(policy.step(feed)["action"], first)
    policy.state = pickle.loads(pickle.dumps(saved))
    np.testing.assert_array_equal(policy.step(feed)["action"], first)


def test_a_change_to_the_state_counts_at_the_next_step(lstm, provider):
    policy, feed = rebatch.load(lstm[1], 3, provider), {"obs": observations(3)}
    first = policy.step(feed)["action"]
    policy.state["h_in"][:] = 0
    policy.state["c_in"] = ZERO
    np.testing.assert_array_equal(policy.step(feed)["action"], first)
    with pytest.raises(rebatch.UsageError, match="'h_in' has 2 rows"):
        policy.state["h_in"] = np.zeros((1, 2, 6), np.float32)


def test_a_shared_state_is_reset_for_all_rows_or_none(tmp_path, provider):
    shared = {"t_in": "shared"}
    runner = rebatch.load(from_text(tmp_path, COUNTER, axes=shared), 3, provider)
    feed = {"obs": np.zeros((3, 4), np.float32)}
    assert [runner.step(feed)["y"][2, 0] for _ in range(3)] == [0, 1, 2]
    with pytest.raises(rebatch.UsageError, match="all rows share the state 't_in'"):
        runner.reset([1])
    runner.reset(np.ones(3, bool))
    assert runner.step(feed)["y"][2, 0] == 0


def test_a_state_of_open_size_may_have_a_first_row_and_grow(tmp_path, provider):
    batched, feed = from_text(tmp_path, CACHE), {"x": np.array([[1], [5]], np.float32)}
    runner = rebatch.load(batched, 2, provider, initial_state={"past": [[3.0]]})
    runner.step(feed)
    assert runner.step(feed)["total"].tolist() == [[3], [5]]
    assert runner.state["past"].tolist() == [[3, 1, 1], [3, 5, 5]]
    runner.reset([1])
    assert runner.step({"x": feed["x"] - 1})["total"].tolist() == [[3], [4]]


def test_a_file_without_a_signature_still_rolls_out(lstm, tmp_path):
    model = onnx.load(lstm[1])
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "old.onnx")
    policy, alone = rebatch.load(tmp_path / "old.onnx"), RowByRow(lstm[0], 3)
    for step in range(3):
        assert_close(policy.step({"obs": observations(3)})["action"], alone.step(observations(3)))
        policy.reset([step])
        alone.reset([step])
    assert policy.batch == 3
