"""How far a model's outputs are from its predecessor's."""

import numpy as np
import pytest
from support import weights, write_model

from rebatch.api.screening import measure_drift
from rebatch.settings import VerifySettings

W = weights(4, 4)
LINEAR = "(float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }"
KINDS = {
    "decision": "(float[1, 4] x) => (int64[1, 1] y) { h = MatMul(x, w) y = ArgMax<axis = 1>(h) }",
    "text": "(float[1, 4] x) => (string[1, 1] y) { h = MatMul(x, w) k = ArgMax<axis = 1>(h) "
    "y = Cast<to = 8>(k) }",
    "ragged": "(float[1, 4] x) => (float[n] y) { h = MatMul(x, w) r = Relu(h) m = Cast<to = 9>(r) "
    "s = Constant<value_ints = [4]>() c = Reshape(m, s) y = Compress(h, c) }",
    "noise": "(float[1, 4] x) => (float[1, 4] y) { h = MatMul(x, w) n = RandomNormalLike(h) "
    "y = Add(h, n) }",
    "sampled": "(float[1, 4] x) => (int32[1, 1] y) { h = MatMul(x, w) y = Multinomial(h) }",
    "dropout": "(float[1, 4] x) => (float[1, 4] y) { h = MatMul(x, w) "
    "r = Constant<value_float = 0.5>() t = Constant<value = bool {1}>() y = Dropout(h, r, t) }",
    "some NaN": "(float[1, 4] x) => (float[1, 4] y) { h = MatMul(x, w) y = Log(h) }",
    "frozen": "(float[3, 4] x) => (float[3, 4] y) { y = MatMul(x, w) }",
    "state": "(float[1, 4] x, float[1, 4] h_in) => (float[1, 4] h_out) { a = MatMul(h_in, w) "
    "b = Add(a, x) h_out = Tanh(b) }",
}


@pytest.fixture
def drift(tmp_path):
    def measure(text, *series, **settings):
        """The drift of the first of these weights from those after it."""
        model, *earlier = (
            (f"m{k}", write_model(tmp_path / f"m{k}.onnx", f"g {text}", w=np.float32(w)))
            for k, w in enumerate(series)
        )
        return measure_drift(model[1], earlier, VerifySettings.of(settings))

    return measure


def test_the_error_is_relative_to_the_predecessor(drift):
    found = drift(LINEAR, 1.25 * W, W)
    assert (found.predecessor, found.output, found.flips, found.recorded) == (
        "m1",
        "y",
        None,
        False,
    )
    assert found.error == pytest.approx(0.25, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_only_other_weights_drift(drift, kind):
    assert drift(KINDS[kind], W, W).error == 0
    found = drift(KINDS[kind], weights(4, 4, seed=1), W)
    assert 0.1 < found.error < np.inf and found == drift(KINDS[kind], weights(4, 4, seed=1), W)


def test_decisions_drift_by_their_flips(drift):
    found = drift(KINDS["decision"], -W, W)
    assert found.error == found.flips == 1


def test_outputs_that_were_zero_have_a_finite_error(drift):
    assert drift(LINEAR, W, 0 * W).error == 1


@pytest.mark.parametrize("text, axes", [(LINEAR, {}), (KINDS["frozen"], {"x": 0})])
def test_recorded_rows_are_used(drift, tmp_path, text, axes):
    rows, changed = weights(20, 4), W.copy()
    rows[:, 0], changed[0] = 0, 5
    np.savez(tmp_path / "rows.npz", x=rows)
    found = drift(text, changed, W, inputs=tmp_path / "rows.npz", axes=axes)
    assert (found.error, found.rows, found.recorded) == (0, 20, True)
    assert drift(text, changed, W, axes=axes).error > 1


def test_each_branch_of_a_shared_input_counts(drift):
    text = """(float[1, 4] x, bool mode) => (float[1, 4] y) { y = If(mode) <
        then_branch = t () => (float[1, 4] a) { a = Neg(x) },
        else_branch = e () => (float[1, 4] b) { b = MatMul(x, w) }> }"""
    assert drift(text, 2 * W, W, axes={"mode": "shared"}).error == pytest.approx(1)


def test_a_predecessor_without_numbers_is_passed_over(drift):
    one_column = W * [np.nan, 1, 1, 1]
    assert drift(LINEAR, W, W * np.nan, one_column, W).predecessor == "m3"
    assert drift(LINEAR, W, one_column) is None and drift(LINEAR, W) is None
    assert drift(LINEAR, one_column, one_column).error == 0


@pytest.mark.parametrize("text", [LINEAR, KINDS["noise"]])
def test_an_unreadable_predecessor_is_passed_over(tmp_path, text):
    model = write_model(tmp_path / "m.onnx", f"g {text}", w=W)
    (tmp_path / "half.onnx").write_bytes(model.read_bytes()[:50])
    earlier = [(name, tmp_path / f"{name}.onnx") for name in ("half", "gone", "m")]
    assert measure_drift(model, earlier, VerifySettings()).predecessor == "m"
