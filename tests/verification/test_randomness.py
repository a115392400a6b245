"""Pinned draws, and draws that two rows share only in part."""

import numpy as np
import onnxruntime as ort
import pytest
from verification.faults import noisy
from verification.models import Case, write

import rebatch
from rebatch.graph import draws
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings


def run_pinned(model, x):
    pinned = draws.pin(model, model.with_name("pinned.onnx"))
    return Session(pinned, RuntimeSettings()).run({"x": x})["y"]


@pytest.mark.parametrize(
    ("draw", "low", "high"),
    [
        ("RandomNormalLike", 0, 1),
        ("RandomNormalLike<mean=5.0, scale=0.1>", 5, 5.1),
        ("RandomUniformLike", 0, 1),
        ("RandomUniformLike<low=-8.0, high=-7.0>", -8, -7),
    ],
)
def test_a_pinned_draw_is_one_likely_value_that_is_neither_the_mean_nor_a_bound(
    draw, low, high, tmp_path
):
    model = Case("(float[B,6] x) => (float[B,6] y)", f"y = {draw}(x)").original(tmp_path)
    (value,) = np.unique(run_pinned(model, np.zeros((1, 6), np.float32)))
    assert low + 1e-3 < value < high - 1e-3


def test_a_pinned_dropout_keeps_every_value_so_that_it_hides_no_fault(tmp_path):
    constants = {"ratio": 0.875, "training": np.bool_(True)}
    case = Case(
        "(float[B,6] x) => (float[B,6] y)", "y = Dropout(x, ratio, training)", "", constants
    )
    expanded = draws.expand_dropout(case.original(tmp_path), tmp_path / "expanded.onnx")
    x = np.float32([[1, 2, 3, 4, 5, 6]])
    np.testing.assert_array_equal(run_pinned(expanded, x), 8 * x)


@pytest.mark.usefixtures("few_rows")
def test_rows_that_share_most_of_their_noise_are_a_mismatch(tmp_path):
    mixed = """
        own = RandomNormalLike<scale=0.1>(x)
        n = Add(own, common)
    """
    case = noisy(
        "common = RandomNormal<shape=[1, 6]>()" + mixed, "common = RandomNormalLike(x)" + mixed
    )
    mismatch = rebatch.verify(case.original(tmp_path), case.changed(tmp_path)).mismatch
    assert "shares its draws with another row" in mismatch.cause


@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("draw", ["RandomNormalLike(x)", "Bernoulli(chance)"])
def test_verifying_leaves_the_callers_draws_alone(draw, tmp_path):
    body = f"chance = Sigmoid(x)\n n = {draw}\n y = Add(x, n)"
    case = Case("(float[B,64] x) => (float[B,64] y)", body)
    original, feed = case.original(tmp_path), {"x": np.zeros((1, 64), np.float32)}
    before = Session(original).run(feed)["y"]
    assert rebatch.verify(original, case.twin(tmp_path), seed=1234).passed
    np.testing.assert_array_equal(Session(original).run(feed)["y"], before)


@pytest.mark.parametrize("draw", ["RandomUniformLike(x)", "Bernoulli(x)"])
def test_the_seed_alone_decides_the_draws_of_a_verification(draw, tmp_path):
    model = Case("(float[B,64] x) => (float[B,64] y)", f"y = {draw}").original(tmp_path)

    def drawn(seed):
        seeded = draws.seed_draws(model, tmp_path / "seeded.onnx", seed)
        return Session(seeded).run({"x": np.full((1, 64), 0.5, np.float32)})["y"].tolist()

    assert drawn(0) == drawn(0) != drawn(1)


@pytest.mark.usefixtures("few_rows")
def test_tuning_leaves_the_callers_dropout_alone(tmp_path):
    """Dropouts without a seed share one generator in the process, which each run advances."""
    body, constants = "y = Dropout(x, half, training)", {"training": np.bool_(True)}
    case = Case("(float[B,64] x) => (float[B,64] y)", body, "", constants)
    original, feed = case.original(tmp_path), {"x": np.ones((1, 64), np.float32)}

    def next_mask(between):
        ort.set_seed(5)
        between()
        return Session(original).run(feed)["y"].tolist()

    def tune():
        rebatch.tune(original, tmp_path / "tuned.onnx", batch=2, threads=1, seconds=0.5)

    assert next_mask(tune) == next_mask(lambda: None)


def spoken(folder, name, low=2, high=32):
    """A model whose draws decide how long its output is, as a speech model's do."""
    body = f"""
        u = RandomUniform<shape=[1], low={low}.0, high={high}.0>()
        n = Cast<to=7>(u)
        y = Slice(x, v0, n, v1)
    """
    return write(folder / name, "(float[B,40] x) => (float[B,?] y)", body)


@pytest.mark.usefixtures("few_rows")
def test_draws_may_decide_the_length_of_a_padded_output(tmp_path):
    original = spoken(tmp_path, "model.onnx")
    converted = rebatch.convert(original, tmp_path / "batch.onnx", pad_ragged=True, verify=True)
    assert converted.verification.passed


@pytest.mark.usefixtures("few_rows")
def test_lengths_that_are_distributed_differently_are_a_mismatch(tmp_path):
    # Pinned, both give 13 values: the narrow range lies around the wide one's pinned draw.
    narrow = spoken(tmp_path, "narrow.onnx", 13, 14)
    rebatch.convert(narrow, tmp_path / "batch.onnx", pad_ragged=True, verify=False)
    check = rebatch.verify(spoken(tmp_path, "model.onnx"), tmp_path / "batch.onnx")
    assert "distributed differently" in check.mismatch.cause


@pytest.mark.usefixtures("few_rows")
def test_a_slow_model_gets_fewer_draws_which_still_show_shared_noise(tmp_path, monkeypatch):
    monkeypatch.setattr("rebatch.verification.checks.draws._SECONDS", 0.0)
    case = noisy("n = RandomNormal<shape=[1, 6]>()")
    original = case.original(tmp_path)
    passed = rebatch.verify(original, case.twin(tmp_path))
    assert passed.passed and any("got 50 draws" in note for note in passed.notes)
    assert "shares its draws" in rebatch.verify(original, case.changed(tmp_path)).mismatch.cause
