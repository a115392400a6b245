"""An open axis is the batch only if the original keeps the entries on it apart."""

import numpy as np
import pytest
from support import by_name, run_model, snakemake, weights, write_model

import rebatch
from rebatch.discovery.original import Original
from rebatch.settings import VerifySettings
from rebatch.verification import verifier

pytestmark = pytest.mark.usefixtures("low_effort")

CONSTANTS = {
    "w": weights(4, 4),
    "table": weights(16, 4, seed=1),
    "short_table": weights(4, 4, seed=2),
    "filters": weights(2, 1, 3),
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array([2]),
    "end": np.array([1 << 30]),
    "first": np.array(0),
    "second": np.array(1),
    "one_row": np.array([1, 4]),
    "hop": np.array([160]),
    "far": np.array(1e4, np.float32),
    "nothing": np.array(0, np.float32),
}
ATTEND = (
    "k = Transpose<perm=[0,2,1]>({0})  s = MatMul({0}, k)  p = Softmax(s)  {1} = MatMul(p, {0})"
)
ATTENTION = ATTEND.format("x", "y")
TIME_FIRST = f"""t = Transpose<perm=[1,0,2]>(x)  {ATTEND.format("t", "a")}
    y = Transpose<perm=[1,0,2]>(a)"""
LAYER = "h = MatMul(x, w)  y = Tanh(h)"
POOL = "h = MatMul({0}, w)  y = ReduceMax<axes=[{1}], keepdims=0>(h)"
QUANTISE = "q, scale, offset = DynamicQuantizeLinear(x)  d = DequantizeLinear(q, scale, offset) "
POSITIONS = "n = Shape<start=1, end=2>(x)  p = Slice({}, zero, n)  y = Add(x, p)"

# Each case has the declared shapes of `x` and `y`, the nodes, a row's shape and the batch axis.
WITHIN_A_ROW = {
    "attention": ("1,N,4", "1,N,4", ATTENTION, (1, 5, 4), 0),
    "unnamed time first": ("?,1,4", "?,1,4", TIME_FIRST, (5, 1, 4), 1),
    "tf2onnx time first": ("unk__7,1,4", "unk__8,1,4", TIME_FIRST, (5, 1, 4), 1),
    "point cloud": ("1,N,4", "1,4", POOL.format("x", 1), (1, 5, 4), 0),
    "bare points": ("num_points,4", "4", POOL.format("x", 0), (5, 4), "new"),
    "causal": ("1,N,4", "1,N,4", "y = CumSum(x, second)", (1, 5, 4), 0),
    "last token": (
        "N,1,4",
        "1,4",
        "s = CumSum(x, first)  y = ReduceMean<axes=[0], keepdims=0>(s)",
        (5, 1, 4),
        1,
    ),
    "positions": ("1,N,4", "1,N,4", POSITIONS.format("table"), (1, 5, 4), 0),
    "few positions": ("1,N,4", "1,N,4", POSITIONS.format("short_table"), (1, 3, 4), 0),
    "one length": ("1,N,4", "1,16,4", "y = Add(x, table)", (1, 16, 4), 0),
    "dilated": ("1,1,n", "1,2,n", "y = Conv<dilations=[8], pads=[8,8]>(x, filters)", (1, 1, 20), 0),
    "window": ("1,1,n", "1,2,m", "y = Conv(x, filters)", (1, 1, 9), 0),
    "quantised attention": ("1,N,4", "1,N,4", QUANTISE + ATTEND.format("d", "y"), (1, 5, 4), 0),
    "quantised points": ("1,N,4", "1,4", QUANTISE + POOL.format("d", 1), (1, 5, 4), 0),
}
BATCHES = {
    "separate": ("N,4", "N,4", LAYER),
    "named": ("batch_size,4", "batch_size,4", "y = CumSum(x, first)"),
    "single": ("N,4", "1,4", "r = Reshape(x, one_row)  y = MatMul(r, w)"),
    "scale": ("N,4", "N,4", QUANTISE + "y = MatMul(d, w)"),
    "noise": ("N,4", "N,4", "r = RandomNormalLike(x)  y = Add(x, r)"),
}


def write(path, inputs, outputs, nodes):
    used = {name: value for name, value in CONSTANTS.items() if name in nodes}
    return write_model(path, f"g ({inputs}) => ({outputs}) {{ {nodes} }}", **used)


def x_to_y(folder, x, y, nodes, *_):
    return write(folder / "model.onnx", f"float[{x}] x", f"float[{y}] y", nodes)


def attention(folder):
    return x_to_y(folder, *WITHIN_A_ROW["attention"])


def axes_of(conversion):
    return {name: choice.axis for name, choice in conversion.inputs.items()}


def assert_whole_rows(original, batched, shape=(1, 5, 4), axis=0, name="x"):
    rows = np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)
    feed = rows if axis == "new" else np.concatenate(rows, axis)
    want = np.array([run_model(original, **{name: row})[0] for row in rows])
    got = run_model(batched, **{name: feed})[0]
    if got.ndim == feed.ndim and axis == 1:
        got = np.moveaxis(got, 1, 0)
    np.testing.assert_allclose(got.reshape(want.shape), want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", WITHIN_A_ROW)
def test_an_axis_within_a_row_is_not_the_batch(tmp_path, case):
    *_, shape, axis = WITHIN_A_ROW[case]
    original, batched = x_to_y(tmp_path, *WITHIN_A_ROW[case]), tmp_path / "batched.onnx"
    conversion = rebatch.convert(original, batched, verify=True)
    assert axes_of(conversion) == {"x": axis}
    assert conversion.inputs["x"].reason.startswith("the original")
    assert_whole_rows(original, batched, shape, axis)


@pytest.mark.parametrize("case", WITHIN_A_ROW)
def test_the_verifier_fails_a_file_that_is_batched_within_a_row(tmp_path, case):
    original, batched = x_to_y(tmp_path, *WITHIN_A_ROW[case]), tmp_path / "batched.onnx"
    axis = [size.isdigit() for size in WITHIN_A_ROW[case][0].split(",")].index(False)
    rebatch.convert(original, batched, {"x": axis}, verify=False)
    cause = rebatch.verify(original, batched).mismatch.cause
    assert "wrong axis" in cause
    assert f"axis {axis} of 'x'" in cause


@pytest.mark.parametrize("case", BATCHES)
def test_a_real_batch_axis_stays(tmp_path, case):
    original = x_to_y(tmp_path, *BATCHES[case])
    conversion = rebatch.convert(original, tmp_path / "batched.onnx", verify=True)
    assert axes_of(conversion) == {"x": 0}
    assert not [note for note in conversion.notes + conversion.verification.notes if "axis" in note]


@pytest.mark.parametrize(
    "nodes",
    [
        "next_cache = Concat<axis=1>(cache, x)",
        "c = Concat<axis=1>(cache, x)  next_cache = Slice(c, two, end, one)",
    ],
    ids=["growing", "sliding"],
)
def test_a_bare_cache_has_its_batch_in_front(tmp_path, nodes):
    original = write(
        tmp_path / "model.onnx",
        "float[1,2] x, float[1,n] cache",
        "float[1,1] y, float[1,m] next_cache",
        f"{nodes}  y = ReduceMean<axes=[1]>(next_cache)",
    )
    conversion = rebatch.convert(original, tmp_path / "batched.onnx", verify=True)
    assert axes_of(conversion) == {"x": 0, "cache": 0}
    assert {choice.axis for choice in conversion.outputs.values()} == {0}
    assert conversion.state == {"next_cache": "cache"}


def test_the_queries_of_cross_attention_follow_its_keys(tmp_path):
    nodes = "k = Transpose<perm=[0,2,1]>(m)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, m)"
    inputs = "float[1,N,4] x, float[1,n,4] m"
    original = write(tmp_path / "model.onnx", inputs, "float[1,N,4] y", nodes)
    conversion = rebatch.convert(original, tmp_path / "batched.onnx", verify=True)
    assert axes_of(conversion) == {"x": 0, "m": 0}


def test_the_verifier_finds_that_an_input_of_several_entries_is_shared(tmp_path):
    nodes = "k = Transpose(m)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, m)"
    original = write(tmp_path / "model.onnx", "float[1,4] x, float[N,4] m", "float[1,4] y", nodes)
    rebatch.convert(original, tmp_path / "batched.onnx", {"m": "shared"}, verify=False)
    check = rebatch.verify(original, tmp_path / "batched.onnx")
    assert check.passed
    assert any("'m', so all rows share" in note for note in check.notes)


def test_the_boxes_that_suppress_each_other_belong_to_one_row(tmp_path):
    inputs = "float[1,N,4] boxes, float[1,1,N] scores"
    nodes = "y = NonMaxSuppression(boxes, scores, end)"
    original = write(tmp_path / "model.onnx", inputs, "int64[K,3] y", nodes)
    assert axes_of(rebatch.inspect(original, pad_ragged=True)) == {"boxes": 0, "scores": 0}


def test_a_label_shows_mixed_entries_too(tmp_path):
    nodes = ATTEND.format("x", "a") + "  y = ArgMax<axis=2, keepdims=0>(a)"
    original = write(tmp_path / "model.onnx", "float[1,N,4] x", "int64[1,N] y", nodes)
    assert axes_of(rebatch.inspect(original)) == {"x": 0}


def test_two_readings_get_a_note_until_the_user_chooses(tmp_path):
    original = x_to_y(tmp_path, "1,N,4", "1,N,4", LAYER)
    conversion = rebatch.inspect(original)
    assert axes_of(conversion) == {"x": 1}
    assert "--axis x=0" in conversion.notes[0]
    assert not rebatch.inspect(original, {"x": 1}).notes


def test_an_original_that_cannot_run_has_its_batch_where_it_cannot_be_wrong(tmp_path):
    conversion = rebatch.inspect(x_to_y(tmp_path, "1,N,4", "1,N,4", "y = custom.Unknown(x)"))
    assert axes_of(conversion) == {"x": 0}
    assert "could not be tested" in conversion.inputs["x"].reason
    conversion = rebatch.inspect(x_to_y(tmp_path, "N,4", "N,4", "y = custom.Unknown(x)"))
    assert axes_of(conversion) == {"x": 0}
    assert "--axis x=new" in conversion.notes[-1]


# Each hides, in a trial on a few samples, that the samples belong together.
HIDDEN = "s = CumSum(x, second)  t = Abs(s)  loud = Greater(t, far)  y = Where(loud, s, nothing)"


@pytest.mark.parametrize(
    ("inputs", "outputs", "nodes"),
    [
        ("float[1,N] x", "float[1,N] y", HIDDEN),
        ("float[N,1] x", "float[N,1] y", HIDDEN.replace("second", "first")),
        ("float[1,N] x", "float[1,N] y, float[1,N] z", f"{HIDDEN}  z = Neg(x)"),
        ("float[1,N] x", "float[1,T] y", "y = Slice(x, zero, end, one, hop)"),
        ("float[1,N] x, float[1] gain", "float[1,N] y", "y = Mul(x, gain)"),
    ],
    ids=["silent", "time first", "one silent output", "one frame", "one value for all"],
)
def test_the_axis_of_size_1_wins_unless_a_trial_shows_a_batch(tmp_path, inputs, outputs, nodes):
    original = write(tmp_path / "model.onnx", inputs, outputs, nodes)
    axis = int(inputs.startswith("float[N"))
    assert set(rebatch.inspect(original).axes.values()) == {axis}


def test_an_open_axis_in_front_wins_over_a_name_without_evidence(tmp_path):
    assert axes_of(rebatch.inspect(x_to_y(tmp_path, "?,N", "?,N", HIDDEN))) == {"x": 0}


def test_a_silent_output_does_not_take_the_batch_from_an_operator(tmp_path):
    nodes = "c = Conv(x, filters)  y = Mul(c, nothing)"
    assert axes_of(rebatch.inspect(x_to_y(tmp_path, "N,1,8", "N,2,6", nodes))) == {"x": 0}


@pytest.mark.parametrize("size", ["n", "num_keypoints"])
def test_a_ragged_output_adds_no_axis_to_an_input_that_has_one(tmp_path, size):
    nodes = """top = ReduceMax<axes=[2], keepdims=0>(x)  row = Gather(top, first)
        good = Greater(row, nothing)  at = NonZero(good)  y = Squeeze(at, zero)"""
    original = write(tmp_path / "model.onnx", f"float[1,{size},4] x", "int64[k] y", nodes)
    assert axes_of(rebatch.inspect(original, pad_ragged=True)) == {"x": 0}


@pytest.mark.parametrize(
    "name", ["last_channel_dynamic_axes_1", "length_dynamic_axes_1", "features_dim_0"]
)
def test_the_words_in_a_generated_name_say_nothing(tmp_path, name):
    assert rebatch.inspect(x_to_y(tmp_path, f"{name},4", "?,4", LAYER)).axes == {"x": 0, "y": 0}
    tokens = x_to_y(tmp_path, f"1,batch_{name},4", "1,?,4", ATTENTION)
    assert rebatch.inspect(tokens).axes == {"x": 0, "y": 0}


def test_an_axis_that_the_user_gives_to_the_verifier_passes_with_a_note(tmp_path):
    original = attention(tmp_path)
    conversion = rebatch.convert(original, tmp_path / "batched.onnx", {"x": 1}, verify=True)
    assert any("mixes the entries" in note for note in conversion.verification.notes)


@pytest.mark.parametrize("shape", ["1,4", "1,seq,4", "1,?,4"])
def test_the_original_is_not_run_without_doubt(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(Original, "session", property(lambda _: pytest.fail("it was run")))
    assert axes_of(rebatch.inspect(x_to_y(tmp_path, shape, shape, LAYER))) == {"x": 0}


def test_a_named_batch_is_the_batch_even_if_the_original_mixes_it(tmp_path):
    original = x_to_y(tmp_path, "batch,N,4", "batch,N,4", "y = Softmax<axis = 0>(x)")
    assert axes_of(rebatch.inspect(original)) == {"x": 0}


def test_the_original_is_not_run_if_its_open_batch_axis_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr(Original, "session", property(lambda _: pytest.fail("it was run")))
    assert not rebatch.inspect(x_to_y(tmp_path, "batch,4", "batch,4", LAYER), {"x": 0}).notes


def test_tuning_settles_the_axis(tmp_path):
    original, batched = attention(tmp_path), tmp_path / "batched.onnx"
    tuned = rebatch.tune(original, batched, batch=8, seconds=0.2)
    assert "mixes" in tuned.conversion.inputs["x"].reason
    assert_whole_rows(original, batched)


@pytest.mark.usefixtures("warm_start")
def test_the_pipeline_settles_the_axis(tmp_path):
    original, out = attention(tmp_path / "checkpoint"), tmp_path / "out"
    done = snakemake(tmp_path, checkpoints=original.parent, outdir=out, optimize=True)
    assert done.returncode == 0, done.stdout
    assert_whole_rows(original, out / by_name(out)["model"]["published"])


def test_an_optimized_model_is_checked_with_several_entries(tmp_path):
    original = attention(tmp_path)
    assert rebatch.optimize(original).verification.passed
    right_for_one_token = x_to_y(tmp_path / "changed", "1,N,4", "1,N,4", "y = Identity(x)")
    assert not verifier.run_same(original, right_for_one_token, VerifySettings()).passed


def test_the_benchmark_converts_a_model_whose_name_for_tokens_suggests_a_batch(tmp_path):
    quick = {"seconds": 0.01, "memory": False}
    measured = rebatch.bench(
        attention(tmp_path), batch_sizes=[2], deadline_ms=0.001, benchmark=quick
    )
    assert not any("same file" in note for note in measured.notes)


def test_each_model_of_a_chain_keeps_its_own_meaning_of_a_name(tmp_path):
    models = {
        "tokens": attention(tmp_path / "tokens"),
        "rows": x_to_y(tmp_path / "rows", *BATCHES["separate"]),
    }
    chained = rebatch.chain(models, tmp_path / "chain.onnx", verify=True)
    conversion = rebatch.convert(chained, tmp_path / "batched.onnx", verify=True)
    assert axes_of(conversion) == {"tokens.x": 0, "rows.x": 0}


@pytest.mark.parametrize(
    ("nodes", "mixes"),
    [
        (LAYER, False),
        ("y = Softmax<axis=0>(x)", True),
        # Only the first entry sees another one, and both have an even number.
        (
            """a = Slice(x, zero, one, zero)  b = Slice(x, two, end, zero)
            c = Slice(b, zero, one, zero)  d = ReduceSum(c, zero)  e = Mul(d, faint)
            f = Add(a, e)  rest = Slice(x, one, end, zero)  y = Concat<axis=0>(f, rest)""",
            True,
        ),
    ],
)
def test_open_and_fixed_axes_get_the_same_test(tmp_path, nodes, mixes):
    def model(rows):
        text = f"m (float[{rows}, 4] x) => (float[{rows}, 4] y) {{ {nodes} }}"
        return write_model(tmp_path / f"{rows}.onnx", text, **CONSTANTS, faint=np.array(0.01, "f"))

    assert ("mixes" in rebatch.inspect(model("N")).inputs["x"].reason) == mixes
    if mixes:
        with pytest.raises(rebatch.UsageError, match="slots interact"):
            rebatch.inspect(model(16), {"x": 0})
    else:
        assert rebatch.inspect(model(16), {"x": 0}).axes["x"] == 0
