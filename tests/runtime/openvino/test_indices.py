"""An index out of range raises, as on the CPU. OpenVINO alone returns zeros or stale rows."""

import numpy as np
import pytest
from runtime.openvino.signing import converted
from support import weights, write_model

import rebatch
from rebatch.errors import ModelError
from rebatch.runtime.openvino import indices

IN_A_BRANCH = """big = Greater(one, zero)  y = If(big) <
    then_branch = a () => (float[b, 1] p) { p = GatherElements<axis=1>(x, i) },
    else_branch = c () => (float[b, 1] q) { q = Cast<to=1>(i) }>"""
IN_A_LOOP = """y = Loop(one, yes, x) <body = g (int64 n, bool go, float[b, k] v)
    => (bool on, float[b, k] w) { on = Identity(go)  w = GatherElements<axis=1>(x, i) }>"""
CONSTANTS = {
    "table": weights(4, 3),
    "zero": np.array(0),
    "one": np.array(1),
    "yes": np.array(True),
}


def steps(runner, places):
    x = weights(len(places), 4, seed=sum(places) % 7)
    return runner.step({"x": x, "i": np.array(places)[:, None]})["y"]


def assert_guarded(path, batch, **keywords):
    runner, cpu = rebatch.load(path, batch, "openvino", **keywords), rebatch.load(path)
    for wrong in (4, -5):
        np.testing.assert_array_equal(steps(runner, [3, -4, 0]), steps(cpu, [3, -4, 0]))
        for _ in range(2):
            with pytest.raises(ModelError, match=r"these rows\. An index .*out of range\. If"):
                steps(runner, [0, wrong, 1])


@pytest.mark.parametrize(("batch", "threads"), [(None, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(table, i)",
        "y = Gather<axis=-1>(x, i)",
        "y = GatherElements<axis=1>(x, i)",
        "y = GatherND(table, i)",
        "y = GatherND<batch_dims=1>(x, i)",
        "u = Cast<to=1>(i)  y = ScatterElements<axis=1>(x, i, u)",
        "u = MatMul(x, table)  y = ScatterND(table, i, u)",
        "f = Cast<to=1>(i)  g = Floor(f)  j = Cast<to=6>(g)  y = Gather(table, j)",
        IN_A_BRANCH,
        IN_A_LOOP,
    ],
)
def test_each_operator(tmp_path, body, batch, threads):
    text = f"m (float[b, 4] x, int64[b, 1] i) => (float[] y) {{ {body} }}"
    assert_guarded(write_model(tmp_path / "m.onnx", text, **CONSTANTS), batch, threads=threads)


@pytest.mark.parametrize(("batch", "shares"), [(None, False), (3, False), (None, True), (3, True)])
def test_an_index_does_not_reach_the_next_row(tmp_path, batch, shares):
    text = "m (float[1, 4] x, int64[1] i) => (float[1, 1] y) { y = Gather<axis=1>(x, i) }"
    batched = converted(write_model(tmp_path / "m.onnx", text), {"i": "new"})
    assert_guarded(batched, batch, shares=shares, threads=2)


def test_the_engines_check_fails_without_the_help_of_gather(tmp_path, monkeypatch):
    """Here Gather returns zeros for such an index, as it does on CUDA."""
    monkeypatch.setattr(indices, "guard", lambda model: None)
    test_an_index_does_not_reach_the_next_row(tmp_path, None, False)


def test_no_indices_are_no_fault(tmp_path):
    text = (
        "m (float[b, 4] x, int64[b, n] i) => (float[b, n] y) { y = GatherElements<axis=1>(x, i) }"
    )
    runner = rebatch.load(write_model(tmp_path / "m.onnx", text), provider="openvino")
    feed = {"x": weights(2, 4), "i": np.zeros((2, 0), np.int64)}
    assert runner.step(feed)["y"].shape == (2, 0)


def test_one_thread_reports_any_failure_of_a_run(tmp_path):
    text = "m (float[b, n] x, float[b, k] z) => (float[b, n] y) { y = Add(x, z) }"
    runner = rebatch.load(write_model(tmp_path / "m.onnx", text), provider="openvino", threads=1)
    runner.step({"x": weights(2, 3), "z": weights(2, 3)})
    with pytest.raises(ModelError, match="OpenVINO cannot run"):
        runner.step({"x": weights(2, 3), "z": weights(2, 4)})
