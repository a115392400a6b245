"""The rows that are drawn from a graph, or from what the user says."""

import numpy as np
import pytest
from verification.models import Case, weights

import rebatch
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings

pytestmark = pytest.mark.usefixtures("few_rows")

PLAIN = Case("(float[B,4] x) => (float[B,4] y)", "y = Tanh(x)")
# The original runs only where `key` is 4321, which no rule can read out of the graph.
LOCKED = Case(
    "(float[B,4] x, int64[B] key) => (float[B,4] y)",
    """
    square = Mul(key, key)
    index = Sub(square, secret)
    gain = Gather(w, index)
    y = Mul(x, gain)
    """,
    constants={"secret": np.int64(4321**2), "w": weights(1, 4)},
)


def opened(case, folder, **settings):
    pair = ModelPair.open(case.original(folder), case.twin(folder), VerifySettings.of(settings))
    return pair.sampler, pair.sampler.scenarios(Session(pair.original))


def drawn(case, folder, **settings):
    """200 rows of each input, before any that the original refuses are dropped."""
    sampler, scenarios = opened(case, folder, **settings)
    rows = sampler.draw(scenarios[0], 200)
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def test_token_ids_span_their_table(tmp_path):
    case = Case(
        "(int64[B,3] ids) => (float[B,3,2] y)",
        "shifted = Add(ids, i2)\n y = Gather(w, shifted)",
        constants={"w": weights(30000, 2)},
    )
    ids = drawn(case, tmp_path)["ids"]
    assert (ids.min(), ids.max()) == (-2, 29997)


def test_a_mode_in_a_float_column_takes_each_value(tmp_path):
    case = Case(
        "(float[B,4] x) => (float[B,4] y)",
        "c = Gather<axis=1>(x, i2)\n mode = Cast<to=7>(c)\n g = Gather(w, mode)\n y = Mul(x, g)",
        constants={"w": weights(5, 4)},
    )
    x = drawn(case, tmp_path)["x"]
    assert set(x[:, 0, 2]) == {0, 1, 2, 3, 4}
    assert x[:, 0, 1].min() < -1


@pytest.mark.parametrize("kind", ["int64", "float", "bool"])
def test_a_mask_has_zeros_and_ones_and_keeps_a_token(kind, tmp_path):
    case = Case(
        f"(float[B,8] x, {kind}[B,8] input_mask) => (float[B,8] y)",
        "keep = Cast<to=1>(input_mask)\n y = Mul(x, keep)",
    )
    mask = drawn(case, tmp_path)["input_mask"]
    assert set(mask.ravel()) == {0, 1}
    assert mask.any(-1).all()


def test_a_masked_signal_is_no_mask(tmp_path):
    case = Case("(float[B,4] masked_image) => (float[B,4] y)", "y = Tanh(masked_image)")
    assert drawn(case, tmp_path)["masked_image"].min() < -1


@pytest.mark.parametrize("operator", ["Log", "Sqrt"])
@pytest.mark.parametrize("source", ["Identity(x)", "Sub(x, one)", "MatMul(x, w)"])
def test_the_inputs_of_a_partial_function_are_in_its_domain(operator, source, tmp_path):
    constants = {"w": np.abs(weights(4, 4))}
    case = Case(PLAIN.signature, f"a = {source}\n y = {operator}(a)", constants=constants)
    rows, session = drawn(case, tmp_path)["x"], Session(case.original(tmp_path))
    assert np.isfinite([session.run({"x": row})["y"] for row in rows]).all()


def test_scales_are_mixed_between_rows(tmp_path):
    sizes = np.abs(drawn(PLAIN, tmp_path)["x"]).max((1, 2))
    assert np.quantile(sizes, 0.95) > 100 * np.quantile(sizes, 0.05)


RATES = """
    wide = Equal(sr, rate)
    y = If(wide) <
        then_branch = high () => (float[] a) { a = Tanh(x) },
        else_branch = low () => (float[] b) { b = Sigmoid(x) }
    >
"""


@pytest.mark.parametrize("broken", ["Tanh", "Sigmoid"])
def test_both_sample_rates_are_checked(broken, tmp_path):
    signature = "(float[B,4] x, int64 sr) => (float[B,4] y)"
    case = Case(signature, RATES, RATES.replace(broken, "Erf"), {"rate": np.int64(16000)})
    _, scenarios = opened(case, tmp_path)
    assert {int(scenario.shared["sr"]) for scenario in scenarios} == {8000, 16000}
    assert not rebatch.verify(case.original(tmp_path), case.changed(tmp_path)).passed
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path))
    assert check.passed
    assert "'sr', so all rows share it" in check.notes[0]


@pytest.mark.parametrize("seed", range(5))
def test_a_shared_switch_takes_the_value_that_is_tested_for(seed, tmp_path):
    signature = "(float[B,4] x, int64 mode) => (float[B,4] y)"
    case = Case(signature, RATES.replace("sr", "mode"), constants={"rate": np.int64(3)})
    _, scenarios = opened(case, tmp_path, seed=seed)
    assert {int(scenario.shared["mode"]) == 3 for scenario in scenarios} == {True, False}


def test_a_rate_that_needs_a_longer_window_gets_it(tmp_path):
    body = RATES.replace("a = Tanh(x)", "a = Reshape(x, framed)")
    constants = {"rate": np.int64(16000), "framed": np.array([0, -1, 128])}
    case = Case("(float[B,samples] x, int64 sr) => (float[] y)", body, constants=constants)
    _, scenarios = opened(case, tmp_path)
    found = {(int(scenario.shared["sr"]), scenario.inputs[0].shape[1]) for scenario in scenarios}
    assert {(8000, 12), (16000, 128)} <= found


def test_an_open_size_is_one_that_the_model_accepts(tmp_path):
    case = Case(
        "(float[B,samples] x) => (float[B,frames,64] y)",
        "y = Reshape(x, framed)",
        constants={"framed": np.array([0, -1, 64])},
    )
    _, scenarios = opened(case, tmp_path)
    assert [scenario.inputs[0].shape for scenario in scenarios] == [(1, 64), (1, 128)]


def test_open_sizes_that_must_be_equal_are(tmp_path):
    case = Case("(float[B,n] x, float[B,m] z) => (float[B,n] y)", "y = Add(x, z)")
    _, scenarios = opened(case, tmp_path)
    assert [[x.shape[1] for x in scenario.inputs] for scenario in scenarios] == [[12, 12], [32, 32]]


def test_a_range_and_columns_override_the_graph(tmp_path):
    spec = {"low": 2, "high": 3, "columns": {0: [7, 9], -1: {"low": -5, "high": -4}}}
    x = drawn(PLAIN, tmp_path, inputs={"x": spec})["x"][:, 0]
    assert set(x[:, 0]) == {7, 9}
    assert 2 <= x[:, 1:3].min() < x[:, 1:3].max() <= 3
    assert -5 <= x[:, 3].min() < x[:, 3].max() <= -4


def test_a_given_shape_is_used(tmp_path):
    case = Case("(float[B,T] x) => (float[B,T] y)", "y = Tanh(x)")
    assert drawn(case, tmp_path, inputs={"x": {"shape": [1, 19]}})["x"].shape == (200, 1, 19)


@pytest.mark.parametrize("shape", [(10, 4), (10, 1, 4)])
def test_recorded_rows_are_the_rows(shape, tmp_path):
    recorded = weights(10, 4)
    np.savez(tmp_path / "rows.npz", x=recorded.reshape(shape))
    x = drawn(PLAIN, tmp_path, inputs=tmp_path / "rows.npz")["x"]
    assert set(map(tuple, x[:, 0])) == set(map(tuple, recorded))


def test_recorded_rows_reach_a_fault_that_drawn_ones_cannot(tmp_path, command):
    fault = "t = Tanh(x)\n hit = Equal(x, code)\n y = Where(hit, zero, t)"
    case = Case(PLAIN.signature, PLAIN.body, fault, {"code": 1234.5})
    rows = weights(10, 4)
    rows[7, 1] = 1234.5
    np.savez(tmp_path / "rows.npz", x=rows)
    files = case.original(tmp_path), case.changed(tmp_path)
    assert command("verify", *files, "--inputs", tmp_path / "rows.npz")[0] == 1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": {"low": 0, "high": 1}}, "'z' is not among the model's inputs"),
        ({"x": {"columns": {4: [1]}}}, "4 is not a column"),
        ({"x": {"choices": ["left"]}}, "are not float32 values"),
        ({"x": {"shape": [1, 5]}}, "a row has the shape"),
        ("missing.npz", "Cannot read rows"),
    ],
)
def test_wrong_inputs_are_refused(inputs, message, tmp_path):
    with pytest.raises(rebatch.UsageError, match=message):
        rebatch.verify(PLAIN.original(tmp_path), PLAIN.twin(tmp_path), inputs=inputs)


def test_without_a_valid_row_there_is_no_pass(tmp_path, command):
    status, lines = command("verify", LOCKED.original(tmp_path), LOCKED.twin(tmp_path))
    assert status == 2
    assert "No valid row" in lines[-1]
    assert "inputs: {key: {low: 0, high: 9}}" in lines[-1]


def test_the_setting_that_the_message_asks_for_helps(tmp_path):
    files = LOCKED.original(tmp_path), LOCKED.twin(tmp_path)
    assert rebatch.verify(*files, inputs={"key": {"low": 4321, "high": 4321}}).passed
