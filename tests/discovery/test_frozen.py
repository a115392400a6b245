"""Models that were traced at a batch above 1."""

import numpy as np
import onnx
import pytest
from support import QUICK, by_name, run_model, snakemake, weights, write_model

import rebatch
from rebatch.api.verify import replay_failure
from rebatch.benchmark import workload
from rebatch.discovery.single_rows import open_pair
from rebatch.settings import VerifySettings

pytestmark = pytest.mark.usefixtures("low_effort")

SIZES = {"batch_sizes": [1, 3, 9]}


def ints(*numbers):
    return np.array(numbers, np.int64)


def dense(path, opset=17, width=5):
    text = f"""g (float[4, 2, {width}] x) => (float[4, {width}] y) {{
        flat = Reshape(x, shape)
        hidden = MatMul(flat, w)
        y = Tanh(hidden)
    }}"""
    return write_model(path, text, opset, w=weights(2 * width, width), shape=ints(4, 2 * width))


def gru(path, steps=5):
    text = f"""g (float[{steps}, 8, 3] x, float[1, 8, 8] h_in)
        => (float[{steps}, 1, 8, 8] y, float[1, 8, 8] h_out) {{
        y, h_out = GRU<hidden_size = 8>(x, w, r, "", "", h_in)
    }}"""
    return write_model(path, text, w=weights(1, 24, 3) / 2, r=weights(1, 24, 8) / 3)


def grey(path):
    text = """g (float[8, 1, 6, 6] x) => (float[8, 1, 4, 4] y) { y = Conv(x, w) }"""
    return write_model(path, text, w=weights(1, 1, 3, 3))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("opset", [7, 10, 13, 17])
def test_any_batch_size_gives_the_rows_of_the_original(tmp_path, opset):
    source, batched = dense(tmp_path / "m.onnx", opset), tmp_path / "b.onnx"
    rebatch.convert(source, batched, {"x": 0}, verify=False)
    rows = normal(12, 2, 5)
    want = np.concatenate([run_model(source, x=group)[0] for group in np.split(rows, 3)])
    for size in (0, 1, 4, 5, 11):
        np.testing.assert_allclose(run_model(batched, x=rows[:size])[0], want[:size], atol=1e-6)
    assert "Loop" not in {node.op_type for node in onnx.load(batched).graph.node}
    assert rebatch.verify(source, batched, **SIZES).passed


def test_less_than_one_group_is_wasted(tmp_path):
    batched = tmp_path / "b.onnx"
    rebatch.convert(dense(tmp_path / "m.onnx"), batched, {"x": 0}, verify=False)
    model = onnx.load(batched)
    model.graph.output.add().name = "hidden"
    onnx.save(model, batched)
    computed = [run_model(batched, x=normal(n, 2, 5))[1].size // 5 for n in (0, 1, 4, 5)]
    assert computed == [0, 4, 4, 8]


def test_slots_are_found_where_other_sizes_equal_their_number(tmp_path):
    text = """g (float[4, 4] x, float[4, 4] z, float[4] bias, float[4, 4] w, float[4] gain)
        => (float[4, 4] y, float[4] twice, int64[4] label) {
        zt = Transpose(z)
        product = MatMul(x, w)
        sum = Sum(product, zt, bias)
        label = ArgMax<axis = 1, keepdims = 0>(sum)
        turned = Transpose(sum)
        y = Mul(turned, gain)
        twice = Add(bias, bias)
    }"""
    source, batched = write_model(tmp_path / "m.onnx", text), tmp_path / "b.onnx"
    axes = rebatch.convert(source, batched, {"x": 0}, verify=False).axes
    shared = dict.fromkeys(["bias", "w", "twice"], "shared")
    assert axes == {"x": 0, "z": 1, "gain": 0, "y": 1, "label": 0} | shared
    x, z, bias, w, gain = normal(7, 4), normal(4, 7), normal(4), normal(4, 4), normal(7)
    y, *_ = run_model(batched, x=x, z=z, bias=bias, w=w, gain=gain)
    np.testing.assert_allclose(y, (x @ w + z.T + bias).T * gain, atol=1e-5)
    assert rebatch.verify(source, batched, **SIZES).passed


def test_merged_slots_get_an_axis_of_their_own(tmp_path):
    text = """g (float[4, 3, 2] x, float[12, 2] blocks, float[12, 2] mixed)
        => (float[12, 2] y, float[12, 2] by_time) {
        flat = Reshape(x, rows)
        y = Add(flat, blocks)
        turned = Transpose<perm = [1, 0, 2]>(x)
        other = Reshape(turned, rows)
        by_time = Mul(other, mixed)
    }"""
    source = write_model(tmp_path / "m.onnx", text, rows=ints(12, 2))
    batched = tmp_path / "b.onnx"
    assert rebatch.convert(source, batched, {"x": 0}, verify=True, **SIZES).axes["y"] == "new"
    for size in (0, 1, 6):
        x, blocks, mixed = (normal(size, 3, 2, seed=seed) for seed in range(3))
        y, by_time = run_model(batched, x=x, blocks=blocks, mixed=mixed)
        np.testing.assert_array_equal(y, x + blocks)
        np.testing.assert_array_equal(by_time, x * mixed)


def test_tokens_of_any_length_are_merged_with_the_slots(tmp_path):
    text = """g (int64[4, T] ids) => (float[N, 3] y) {
        flat = Reshape(ids, all)
        y = Gather(table, flat)
    }"""
    table, batched = weights(9, 3), tmp_path / "b.onnx"
    source = write_model(tmp_path / "m.onnx", text, all=ints(-1), table=table)
    rebatch.convert(source, batched, {"ids": 0}, verify=True, **SIZES)
    ids = np.random.default_rng(0).integers(9, size=(5, 7))
    np.testing.assert_array_equal(run_model(batched, ids=ids)[0], table[ids])


def test_a_recurrent_state_is_kept_by_the_runner(tmp_path):
    source, batched = gru(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, {"x": 1}, verify=True, **SIZES)
    assert converted.axes == {"x": 1, "h_in": 1, "y": 2, "h_out": 1}
    assert converted.verification.rollout_steps > 1
    runner, state = rebatch.load(batched, threads=1), np.zeros((1, 8, 8), np.float32)
    for step in range(3):
        x = normal(5, 8, 3, seed=step)
        want, state = run_model(source, x=x, h_in=state)
        np.testing.assert_allclose(runner.step({"x": x[:, :3]})["y"], want[:, :, :3], atol=1e-5)
    assert rebatch.load(batched, threads=1).step({"x": x[:, :0]})["y"].shape == (5, 1, 0, 8)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Softmax<axis = 0>(x)", "slots interact"),
        ("other = Gather(x, swap) y = Add(x, other)", "slots interact"),
        ("y = Mul(x, last)", "treats its slots differently"),
    ],
)
def test_slots_that_are_no_rows_are_refused(tmp_path, body, cause):
    text = f"g (float[5, 3] x) => (float[5, 3] y) {{ {body} }}"
    last = np.array([[1], [1], [1], [1], [2]], np.float32)
    source = write_model(tmp_path / "m.onnx", text, swap=ints(2, 1, 0, 3, 4), last=last)
    with pytest.raises(rebatch.UsageError, match=cause):
        rebatch.convert(source, tmp_path / "b.onnx", {"x": 0}, verify=False)
    claimed = "g (float[batch, 3] x) => (float[batch, 3] y) { y = Identity(x) }"
    check = rebatch.verify(source, write_model(tmp_path / "b.onnx", claimed))
    assert cause in check.mismatch.cause


def test_an_input_without_slots_cannot_differ_between_rows(tmp_path):
    text = "g (float[4, 3] x, float[3] bias) => (float[4, 3] y) { y = Add(x, bias) }"
    with pytest.raises(rebatch.UsageError, match="cannot have them"):
        rebatch.inspect(write_model(tmp_path / "m.onnx", text), {"x": 0, "bias": "new"})


def test_a_wrong_file_fails_and_is_replayed(tmp_path):
    source, batched, rows = dense(tmp_path / "m.onnx"), tmp_path / "b.onnx", tmp_path / "rows.npz"
    rebatch.convert(source, batched, {"x": 0}, verify=False)
    model = onnx.load(batched)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Softsign"
    onnx.save(model, wrong := tmp_path / "wrong.onnx")
    check = rebatch.verify(source, wrong, save_rows=rows)
    assert "Tanh" in check.mismatch.first_node
    assert str(source) in check.mismatch.replay
    assert not replay_failure(source, wrong, rows, VerifySettings()).passed
    assert replay_failure(source, batched, rows, VerifySettings()).passed


@pytest.mark.parametrize(
    ("make", "option"),
    [(dense, "x=0"), (grey, "x=0"), (gru, "x=1"), (lambda path: gru(path, steps=1), "x=1")],
)
def test_by_default_a_row_is_a_whole_call_and_the_note_has_the_option(tmp_path, make, option):
    source = make(tmp_path / "m.onnx")
    converted = rebatch.convert(source, tmp_path / "b.onnx", verify=True, batch_sizes=[2])
    assert set(converted.axes.values()) == {"new"}
    assert any(f"`--axis {option}`" in note for note in converted.notes)


@pytest.mark.parametrize("budget", [{}, {"max_error": 0.05}])
def test_tuning_keeps_the_rows(tmp_path, budget):
    source, batched = dense(tmp_path / "m.onnx", width=256), tmp_path / "b.onnx"
    tuned = rebatch.tune(source, batched, {"x": 0}, batch=50, threads=1, seconds=1, **budget)
    assert tuned.conversion.axes == {"x": 0, "y": 0}
    assert not [note for note in tuned.tuning.notes if "failed" in note]
    assert run_model(batched, x=normal(3, 2, 256))[0].shape == (3, 256)


def test_the_loop_calls_the_original_on_full_groups(tmp_path):
    source, batched = dense(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    rebatch.convert(source, batched, {"x": 0}, verify=False)
    assert rebatch.bench(batched, source, **QUICK).loop.rows_per_s > 0
    pair = open_pair(source, batched, VerifySettings())
    calls, rows = workload.Workload.of(pair).loop(pair.settings)
    assert rows == len(np.unique(calls[0]()[0], axis=0)) == 4


@pytest.mark.usefixtures("warm_start")
def test_the_pipeline_takes_the_axis_from_the_config(tmp_path):
    gru(tmp_path / "m.onnx")
    models = {"m": {"axes": {"x": 1}}}
    done = snakemake(tmp_path, checkpoints=["m.onnx"], models=models, outdir="out", optimize=True)
    assert done.returncode == 0, done.stdout
    (model,) = by_name(tmp_path / "out").values()
    assert model["verification"]["axes"]["h_in"] == 1
