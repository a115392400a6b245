"""Extreme rows and unusual sizes find faults, raise no false alarm, and respect the user's rows."""

import numpy as np
import pytest
from support import write_model
from verification.extreme_faults import EXTREME_FAULTS, front
from verification.models import Case, weights

import rebatch
from rebatch.runtime.session import Session
from rebatch.sampling.hazards import find_hazards
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings

pytestmark = pytest.mark.usefixtures("few_rows")


@pytest.mark.parametrize("name", EXTREME_FAULTS)
def test_a_fault_fails_and_its_correct_twin_passes(name, tmp_path):
    case = EXTREME_FAULTS[name]
    twin = rebatch.verify(case.original(tmp_path), case.twin(tmp_path))
    assert twin.passed, twin.mismatch
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path))
    assert not check.passed
    assert check.mismatch.batch is not None


def test_a_failure_on_an_extreme_row_says_so_and_can_be_replayed(tmp_path, command):
    case = EXTREME_FAULTS["IsNaN guard dropped"]
    original, changed, rows = case.original(tmp_path), case.changed(tmp_path), tmp_path / "rows.npz"
    assert "with NaN" in rebatch.verify(original, changed, save_rows=rows).mismatch.cause
    assert command("verify", original, changed, "--replay", rows)[0] == 1
    assert command("verify", original, case.twin(tmp_path), "--replay", rows)[0] == 0


def test_extreme_rows_are_counted_but_leave_the_reported_difference_alone(tmp_path):
    case = front("g = Identity(x)", "g = Mul(x, off)", off=1.00001)
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path))
    assert check.passed
    assert check.extreme_rows > 20
    assert 0 < check.max_abs_diff < 1e-3


def test_a_users_absolute_tolerance_does_not_fail_large_rows(tmp_path):
    case = front("g = Identity(x)", "g = Mul(x, off)", off=1.00001)
    files = case.original(tmp_path), case.changed(tmp_path)
    assert rebatch.verify(*files, rtol=0, atol=1e-3).passed


# The second form takes the maximum in the opposite order, as another kernel might.
MAXIMUM = Case(
    "(float[B,6] x) => (float[B,1] y, float[B,6] t)",
    "y = ReduceMax(x, v1)\n t = Tanh(x)",
    "r = Slice(x, back, start, v1, back)\n y = ReduceMax(r, v1)\n t = Tanh(x)",
)


def test_a_maximum_of_nan_that_depends_on_the_kernel_is_noted(tmp_path):
    wrong = "bad = IsNaN(x)\n r = Where(bad, big, x)\n m = ReduceMax(r, v1)\n"
    wrong += "s = ReduceMax(x, v1)\n f = Cast<to=1>(bad)\n low = ReduceMin(f, v1)\n"
    wrong += "all = Cast<to=9>(low)\n y = Where(all, s, m)\n t = Tanh(x)"
    case = Case(MAXIMUM.signature, MAXIMUM.body, wrong, {"big": 1e30})
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path))
    assert check.passed
    assert "depends on the kernel (ReduceMax)" in check.notes[0]
    assert rebatch.verify(MAXIMUM.original(tmp_path), MAXIMUM.changed(tmp_path)).passed


def test_an_output_beside_an_undefined_one_is_still_judged(tmp_path):
    wrong = MAXIMUM.other.replace(
        "t = Tanh(x)",
        """bad = IsNaN(x)\n f = Cast<to=1>(bad)\n low = ReduceMin(f, v1)\n all = Cast<to=9>(low)
        some = Xor(bad, all)\n g = Where(some, zero, x)\n t = Tanh(g)""",
    )
    case = Case(MAXIMUM.signature, MAXIMUM.body, wrong)
    assert rebatch.verify(case.original(tmp_path), case.changed(tmp_path)).mismatch.output == "t"


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("Clip at 100 dropped", {"low": -5, "high": 5}),
        ("IsNaN guard dropped", {"choices": [0.5, 2]}),
        ("IsNaN guard dropped", {"columns": {k: [0.5, 2] for k in range(6)}}),
        ("uint8 read as int8", {"low": 0, "high": 127}),
        ("negative indices clamped", {"low": 0, "high": 49}),
        ("guard on any infinity in the batch", {"low": -5, "high": 5}),
        ("cut at 32 frames", {"shape": [1, 20, 4]}),
    ],
)
def test_rows_stay_within_what_the_user_gave(name, given, tmp_path):
    case = EXTREME_FAULTS[name]
    files = case.original(tmp_path), case.changed(tmp_path)
    assert rebatch.verify(*files, inputs={"x": given}).passed


@pytest.mark.parametrize(
    ("name", "shape"), [("Clip at 100 dropped", (9, 6)), ("cut at 32 frames", (9, 20, 4))]
)
def test_recorded_rows_are_not_made_extreme(name, shape, tmp_path):
    np.savez(tmp_path / "rows.npz", x=weights(*shape))
    case = EXTREME_FAULTS[name]
    files = case.original(tmp_path), case.changed(tmp_path)
    check = rebatch.verify(*files, inputs=tmp_path / "rows.npz")
    assert (check.passed, check.extreme_rows) == (True, 0)


def test_inputs_that_set_a_size_or_end_a_loop_stay_moderate(tmp_path):
    signature = """(float[B,4] x, int64 n, int64[B] a, int64[B] b, float[1,4] z)
        => (float[B,4] t, int64[] steps, int64[B] ratio, float[1,4] y)"""
    body = """
        steps = Range(i0, n, i1)
        t = Tanh(x)
        ratio = Div(a, b)
        go = Greater(one, zero)
        y = Loop("", go, z) <body = halve (int64 i, bool on, float[] v) => (bool more, float[] u) {
            u = Mul(v, half)
            top = ReduceMax<keepdims=0>(u)
            more = Greater(top, one)
        }>
    """
    case = Case(signature, body)
    pair = ModelPair.open(case.original(tmp_path), case.twin(tmp_path), VerifySettings())
    pair.sampler.scenarios(Session(pair.original))
    hazards = find_hazards(pair.model.graph)
    assert (hazards.keep_small, hazards.keep_ordinary) == ({"n", "a"}, {"z"})
    assert rebatch.verify(pair.original, pair.batched).passed


def test_sizes_under_one_name_may_have_to_differ(tmp_path):
    body = """
        n = Shape<start=1>(frames)
        target = Concat<axis=0>(v0, n, v4)
        framed = Reshape(audio, target)
        level = ReduceMean<keepdims=0>(framed, v2)
        y = Add(level, frames)
    """
    case = Case("(float[B,time] frames, float[B,time] audio) => (float[B,n] y)", body)
    assert rebatch.verify(case.original(tmp_path), case.twin(tmp_path)).passed


@pytest.mark.parametrize(
    ("right", "wrong"), [("", ""), ('"LOWER"', '"NONE"'), ('"sea"', '"see"'), ('"TF"', '"IDF"')]
)
def test_a_text_model_gets_sentences_from_its_vocabulary(right, wrong, tmp_path):
    text = """text (string[1] x) => (float[1, 4] y) {
        low = StringNormalizer<case_change_action="LOWER", locale="C">(x)
        words, count = StringSplit(low)
        y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=0,
            ngram_counts=[0, 3], ngram_indexes=[0, 1, 2, 3],
            pool_strings=["red", "green", "blue", "deep", "sea"]>(words)
    }"""
    original = write_model(tmp_path / "model.onnx", text, opset=20)
    changed = text.replace("[1", "[batch").replace(right, wrong)
    check = rebatch.verify(original, write_model(tmp_path / "changed.onnx", changed, opset=20))
    assert check.passed == (not wrong)
    assert check.outputs[0].status == "checked"
