import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from runner.models import RowByRow, assert_close, lstm, observations
from runtime.openvino.signing import converted
from support import policy, run_model, weights, write_model

import rebatch
from rebatch.errors import ModelError, SurroundingsError
from rebatch.runtime.openvino import package

WAYS = [{}, {"shares": True}, {"shares": True, "tile": 2}]


def rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def load(path, batch=None, **keywords):
    return rebatch.load(path, batch, "openvino", **keywords)


def test_it_is_imported_only_when_asked_for_and_then_without_telemetry(tmp_path):
    batched, home = converted(policy(tmp_path / "m.onnx")), tmp_path / "home"
    home.mkdir()
    script = """
import sys, rebatch
def refuse(event, arguments):
    if event.startswith("socket.") and event != "socket.gethostname":
        raise SystemExit(event)
sys.addaudithook(refuse)
rebatch.load(sys.argv[1])
assert "openvino" not in sys.modules
rebatch.load(sys.argv[1], provider="openvino")
assert "openvino" in sys.modules
assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
"""
    environment = {k: v for k, v in os.environ.items() if k != "CI"} | {"HOME": str(home)}
    subprocess.run([sys.executable, "-c", script, batched], env=environment, check=True)
    assert not list(home.iterdir())


def test_a_missing_package_is_the_machines_fault(tmp_path, monkeypatch):
    batched = converted(policy(tmp_path / "m.onnx"))
    package.openvino.cache_clear()
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(SurroundingsError, match="pip install openvino"):
        load(batched)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("batch", [None, 5])
def test_a_rollout_equals_the_original_row_by_row(tmp_path, way, batch):
    original = lstm(tmp_path / "m.onnx")
    runner, reference = load(converted(original, **way), batch), RowByRow(original, 5)
    for step in range(4):
        obs = observations(5, step)
        assert_close(runner.step({"obs": obs})["action"], reference.step(obs))
        runner.reset([step])
        reference.reset([step])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("batch", "width"), [(301, 3), (7, 9000)])
def test_steps_change_neither_inputs_nor_earlier_outputs(tmp_path, way, batch, width):
    """Wide rows are lent to OpenVINO, narrow ones are copied, and 301 rows reuse requests."""
    text = f"""m (float[1, {width}] x, float[2, 1, {width}] past, float gain, float[1, 2] unused)
        => (float[1, {width}] y, float[2, 1, {width}] z, float[1, {width}] x) {{
        y = Relu(x)  z = Mul(past, gain)
    }}"""
    batched = converted(write_model(tmp_path / "m.onnx", text), {"gain": "shared"}, **way)
    runner, steps = load(batched, batch, state={}), []
    for seed in range(3):
        feed = {"x": rows(batch, width, seed=seed), "past": rows(2, batch, width, seed=seed)}
        feed |= {"gain": np.array(seed + 2, np.float32), "unused": rows(batch, 2)}
        feed["x"].flags.writeable = seed != 1
        feed["past"] = np.asfortranarray(feed["past"]) if seed == 2 else feed["past"]
        steps.append((feed, runner.step(feed)))
    for seed, (feed, got) in enumerate(steps):
        x = rows(batch, width, seed=seed)
        np.testing.assert_array_equal(feed["x"], x)
        np.testing.assert_array_equal(got["x"], x)
        np.testing.assert_array_equal(got["y"], np.maximum(x, 0))
        np.testing.assert_array_equal(got["z"], rows(2, batch, width, seed=seed) * (seed + 2))
        assert not np.shares_memory(got["x"], feed["x"])


@pytest.mark.parametrize("way", WAYS)
def test_other_shapes_and_an_empty_batch_work_with_a_fixed_batch(tmp_path, way):
    text = "m (float[1, n] x) => (float[1, n] y) { y = Neg(x) }"
    runner = load(converted(write_model(tmp_path / "m.onnx", text), {"x": 0}, **way), 5)
    for shape in [(5, 1), (5, 2), (0, 2), (5, 3), (5, 4), (5, 1)]:
        x = rows(*shape)
        np.testing.assert_array_equal(runner.step({"x": x})["y"], -x, strict=True)


def test_it_computes_in_float32_unless_the_signature_asks_for_bfloat16(tmp_path):
    original, obs = policy(tmp_path / "m.onnx"), rows(16, 4, 8)

    def error(provider, **execution):
        batched = converted(original, **execution)
        got = rebatch.load(batched, 16, provider).step({"obs": obs})["action"]
        return np.abs(got - run_model(batched, obs=obs)[0]).max()

    assert error("openvino") < 1e-5
    assert error("cpu", precision="bfloat16") < 1e-5
    if "BF16" in package.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        assert 1e-4 < error("openvino", precision="bfloat16") < 0.05
        check = rebatch.verify(original, tmp_path / "batched.onnx", providers=["openvino"])
        assert "asks for bfloat16 arithmetic" in check.mismatch.cause


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_external_data_is_read_at_once_and_through_links(tmp_path, link):
    text = "m (float[b, 300] x) => (float[b, 300] y) { y = Add(x, w) }"
    w = weights(1, 300)
    path = write_model(tmp_path / "model/m.onnx", text, w=w)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin")
    data = path.with_name("w.bin")
    if link:
        link(data := data.rename(tmp_path / "blob"), path.with_name("w.bin"))
    runner = load(path, 2)
    with data.open("r+b") as file:
        file.write(bytes(w.nbytes))
    path.unlink()
    assert_close(runner.step({"x": rows(2, 300)})["y"], rows(2, 300) + w)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("m (double[b, 2] x) => (double[b, 2] y) { y = Neg(x) }", "'x' has the type double"),
        ("m (string[b] x) => (string[b] y) { y = Identity(x) }", "'x' has the type string"),
        ("m (float[b, 2] x) => (float[b, 2] y) { y = RandomNormalLike(x) }", "random draws"),
        ("m (float[b, 2] x) => (float[b, 2] y) { y = custom.Unheard(x) }", "custom.Unheard"),
    ],
)
def test_what_it_cannot_compute_is_refused(tmp_path, text, cause):
    with pytest.raises(ModelError, match=f"OpenVINO cannot load .*{cause}.*'cpu'"):
        load(write_model(tmp_path / "m.onnx", text), 2)


def test_an_integer_beyond_32_bits_is_refused(tmp_path):
    text = "m (int64[b] x) => (int64[b] y) { y = Neg(x) }"
    runner = load(write_model(tmp_path / "m.onnx", text))
    assert runner.step({"x": np.array([7])})["y"].tolist() == [-7]
    with pytest.raises(ModelError, match="32 bits"):
        runner.step({"x": np.array([1 << 40])})


def test_a_loop_with_a_negative_count_takes_no_turn(tmp_path):
    text = """m (float[b, 2] x, int64 turns) => (float[b, 2] y) {
        y = Loop(turns, yes, x) <body = g (int64 i, bool go, float[b, 2] v) => (bool on, float[b, 2] w) {
            on = Less(i, last)  w = Add(v, v)
        }>
    }"""  # noqa: E501
    path = write_model(tmp_path / "m.onnx", text, yes=np.array(True), last=np.array(9))
    runner, x = load(path, axes={"turns": "shared"}), rows(3, 2)
    for turns, factor in [(2, 4), (0, 1), (-1, 1)]:
        assert_close(runner.step({"x": x, "turns": np.array(turns)})["y"], x * factor)
