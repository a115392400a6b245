"""Models that declare their batch as open, but were traced at a batch above 1."""

import numpy as np
import pytest
from support import run_model, weights, write_model

import rebatch

SLOTS = 6
QUICK = {"batch_sizes": [1, 7], "effort": 0.25}
CONSTANTS = {
    "w": weights(4, 4),
    "spread": np.ones((SLOTS, 4), np.float32),
    "flat": np.array([SLOTS, 4]),
    "rest": np.array([SLOTS, -1]),
    "pairs": np.array([2 * SLOTS, 2]),
    "back": np.array([-1, 4]),
    "front": np.array([0]),
    "lead": np.array([0, 1]),
    "gates": weights(1, 12, 4),
    "start": np.zeros((1, SLOTS, 4), np.float32),
}
TRACED = {
    "concat": "y = Concat<axis = 1>(x, spread)",
    "reshape": "r = Reshape(x, flat)  y = MatMul(r, w)",
    "reshape the rest": "r = Reshape(x, rest)  y = MatMul(r, w)",
    "merged": "r = Reshape(x, pairs)  s = Softmax(r)  y = Reshape(s, back)",
    "first state": """t = Unsqueeze(x, front)
        o = GRU<hidden_size = 4>(t, gates, gates, "", "", start)
        y = Squeeze(o, lead)""",
}


def write(folder, nodes, inputs="float[batch_size, 4] x"):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    return write_model(folder / "m.onnx", f"g ({inputs}) => (float[?, ?] y) {{ {nodes} }}", **used)


def assert_rows(source, batched, names="x"):
    feed = {name: weights(2 * SLOTS, 4, seed=k) for k, name in enumerate(names)}
    groups = ({n: a[k : k + SLOTS] for n, a in feed.items()} for k in (0, SLOTS))
    want = np.concatenate([run_model(source, **group)[0] for group in groups])
    for size in (1, SLOTS + 1):
        got = run_model(batched, **{name: a[:size] for name, a in feed.items()})[0]
        np.testing.assert_allclose(got, want[:size], atol=1e-6)


@pytest.mark.parametrize("case", TRACED)
def test_the_declared_batch_becomes_dynamic(tmp_path, case):
    source, batched = write(tmp_path, TRACED[case]), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, **QUICK)
    assert converted.axes == {"x": 0, "y": 0} and not converted.looped
    assert f"takes {SLOTS} rows at a time" in converted.notes[0]
    assert_rows(source, batched)


def test_the_axis_of_one_input_finds_the_others(tmp_path):
    nodes = "s = Mul(x, z)  y = Concat<axis = 1>(s, spread)"
    source, batched = write(tmp_path, nodes, "float[N, 4] x, float[?, 4] z"), tmp_path / "b.onnx"
    assert rebatch.convert(source, batched, {"x": 0}, **QUICK).axes == dict.fromkeys("xzy", 0)
    assert_rows(source, batched, "xz")


def test_a_single_row_that_is_broadcast_is_a_slot_only_if_the_axis_is_given(tmp_path):
    source, batched = write(tmp_path, "y = Add(x, spread)"), tmp_path / "b.onnx"
    rebatch.convert(source, batched, **QUICK)
    assert run_model(batched, x=weights(2, 4))[0].shape == (2, SLOTS, 4)
    rebatch.convert(source, batched, {"x": 0}, **QUICK)
    assert_rows(source, batched)


def test_slots_that_interact_are_refused(tmp_path):
    source = write(tmp_path, "r = Reshape(x, flat)  y = Softmax<axis = 0>(r)")
    with pytest.raises(rebatch.UsageError, match=r"slots interact.*'new'.*shape: \[6, 4\]"):
        rebatch.inspect(source)
    rebatch.convert(source, tmp_path / "b.onnx", {"x": "new"}, inputs={"x": {"shape": [6, 4]}})


def test_a_wrong_file_fails(tmp_path):
    source, batched = write(tmp_path, TRACED["reshape"]), tmp_path / "b.onnx"
    other = write(tmp_path / "other", "r = Reshape(x, flat)  y = Tanh(r)")
    rebatch.convert(other, batched, verify=False)
    assert not rebatch.verify(source, batched, **QUICK).passed


@pytest.mark.parametrize("budget", [{}, {"max_error": 0.05}])
def test_tuning_keeps_the_rows(tmp_path, budget):
    source, batched = write(tmp_path, TRACED["reshape"]), tmp_path / "b.onnx"
    rebatch.tune(source, batched, batch=8, threads=1, seconds=0.1, **QUICK, **budget)
    assert run_model(batched, x=weights(3, 4))[0].shape == (3, 4)
