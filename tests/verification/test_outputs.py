"""Kinds of outputs and of files, and the figures that a pass reports."""

import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import policy, with_data_file
from verification.faults import DENSE, FAULTS, LAYER, dense
from verification.models import Case, weights, write

import rebatch
from rebatch.runtime.session import Session
from rebatch.settings import VerifySettings
from rebatch.verification import verifier

pytestmark = pytest.mark.usefixtures("few_rows")


def test_even_the_shortest_sweep_has_the_sizes_that_matter(tmp_path):
    case = FAULTS["leak"]
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path), batch_sizes=[19])
    assert {1, 2, 3, 5, 19, 101} <= {size.batch for size in check.sizes}
    assert check.axes == {"x": 0, "y": 0}


@pytest.mark.parametrize(
    ("body", "note"), [("z = Add(x, nan)", "is all NaN"), ("z = Max(t, one)", "never varies")]
)
def test_a_constant_or_nan_output_is_unchecked(body, note, tmp_path, command):
    both = Case("(float[B,3] x) => (float[B,3] t, float[B,3] z)", f"t = Sin(x)\n {body}")
    check = rebatch.verify(both.original(tmp_path), both.twin(tmp_path))
    assert check.passed
    assert [(o.status, o.note) for o in check.outputs] == [("checked", ""), ("unchecked", note)]

    alone = Case("(float[B,3] x) => (float[B,3] z)", both.body)
    status, lines = command("verify", alone.original(tmp_path), alone.twin(tmp_path))
    assert status == 1
    assert lines[-1].startswith(f"MISMATCH: no output could be checked: 'z' {note}")


@pytest.mark.parametrize("name", ["N", "unk__12", "?"])
def test_the_batch_may_have_any_name(name, tmp_path):
    case = FAULTS["leak"]
    assert rebatch.verify(case.original(tmp_path), case.twin(tmp_path, name)).passed
    assert not rebatch.verify(case.original(tmp_path), case.changed(tmp_path, name)).passed


@pytest.mark.parametrize(
    ("row", "batch", "axis"),
    [
        ("2,1,4", "2,?,4", 1),
        ("1,1,4", "1,?,4", 1),
        ("4", "?,4", "new"),
        ("1,4", "?,1,4", "new"),
        ("3,4", "?,4", 0),
        ("1,T,4", "?,?,4", 0),
        ("T,1,4", "?,?,4", 1),
    ],
)
def test_axes_are_read_from_the_two_files(row, batch, axis, tmp_path):
    files = [
        write(tmp_path / f"{k}.onnx", f"(float[{shape}] x) => (float[{shape}] y)", "y = Softmax(x)")
        for k, shape in enumerate((row, batch))
    ]
    check = rebatch.verify(*files)
    assert (check.mismatch, check.axes) == (None, {"x": axis, "y": axis})


def test_the_axis_that_was_opened_is_the_batch_whatever_another_is_called(tmp_path):
    case = Case("(float[B,n] x) => (float[B,n] y)", "y = Softmax(x)")
    check = rebatch.verify(case.original(tmp_path), case.twin(tmp_path, "?"))
    assert (check.mismatch, check.axes) == (None, {"x": 0, "y": 0})


def test_a_given_tolerance_replaces_the_default(tmp_path):
    case = dense("y = Mul(t, off)")
    files = case.original(tmp_path), case.changed(tmp_path)
    assert rebatch.verify(*files, rtol=0.02).passed
    assert rebatch.verify(*files, atol=0.02).passed
    assert not rebatch.verify(*files, rtol=0.005).passed


def test_float16_inside_a_model_sets_its_tolerance(tmp_path):
    body = "low = Cast<to=10>(x)\n t = Tanh(low)\n y = Cast<to=1>(t)"
    case = Case("(float[B,6] x) => (float[B,6] y)", body, "t = Tanh(x)\n y = Mul(t, off)")
    case.constants["off"] = 1.0005
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path))
    assert check.passed
    assert check.max_abs_diff > 1e-4


@pytest.mark.parametrize(("scores", "passes"), [("Identity(p)", True), ("Mul(p, p)", False)])
def test_maps_are_compared(scores, passes, tmp_path):
    body = "p = Softmax(x)\n q = {}\n y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5, 6]>(q)"
    signature = "(float[B,3] x) => (seq(map(int64, float)) y)"
    case = Case(signature, body.format("Identity(p)"), body.format(scores))
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path))
    assert (check.passed, check.outputs[0].status) == (passes, "checked")


RAGGED = Case("(float[B,6] x) => (int64[2,n] y)", "hit = Greater(x, zero)\n y = NonZero(hit)")


def test_a_ragged_output_is_a_mismatch(tmp_path):
    assert not rebatch.verify(RAGGED.original(tmp_path), RAGGED.twin(tmp_path)).passed


@pytest.mark.parametrize("broken", [None, "y", "y_lengths"])
def test_a_padded_output_is_compared_with_its_lengths(broken, tmp_path):
    original, batched = RAGGED.original(tmp_path), tmp_path / "padded.onnx"
    rebatch.convert(original, batched, pad_ragged=True, verify=False)
    model = onnx.load(batched)
    for node in model.graph.node if broken else ():
        for names in (node.input, node.output):
            names[:] = ["right" if name == broken else name for name in names]
    if broken:
        model.graph.node.append(onnx.helper.make_node("Add", ["right", "right"], [broken]))
    onnx.save(model, batched)
    mismatch = rebatch.verify(original, batched).mismatch
    assert (mismatch and mismatch.output) == broken


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("noise frozen", "compared with the draws pinned, and tested for its distribution"),
        ("coins of another chance", "tested for its distribution"),
    ],
)
def test_a_random_output_says_how_it_was_checked(name, note, tmp_path):
    case = FAULTS[name]
    (output,) = rebatch.verify(case.original(tmp_path), case.twin(tmp_path)).outputs
    assert output.status == "random"
    assert output.note.startswith(note)


@pytest.fixture
def open_models(monkeypatch):
    """How many models were open, each time that one more was opened."""
    alive, counts, start = weakref.WeakSet(), [], Session.__init__

    def counting(self, model, *args, **options):
        if isinstance(model, Path):  # other sessions only evaluate a single node
            alive.add(self)
            counts.append(len(alive))
        start(self, model, *args, **options)

    monkeypatch.setattr(Session, "__init__", counting)
    return counts


@pytest.mark.parametrize("write_policy", [policy, with_data_file])
def test_weights_count_wherever_they_are_stored(write_policy, tmp_path, monkeypatch, open_models):
    monkeypatch.setattr("rebatch.verification.case._OPEN_BYTES", 32 * 16 * 4)  # the policy's layer
    original = write_policy(tmp_path / "m.onnx")
    rebatch.convert(original, tmp_path / "b.onnx", verify=False)
    assert rebatch.verify(original, tmp_path / "b.onnx").passed
    assert set(open_models) == {1}


@pytest.mark.parametrize(
    "name",
    [
        "ties of ArgMax on a saturated score",
        "state drifts by a factor",
        "noise shared between rows",
    ],
)
def test_one_large_model_is_loaded_at_a_time(name, tmp_path, monkeypatch, open_models):
    monkeypatch.setattr("rebatch.verification.case._OPEN_BYTES", 0)
    case = FAULTS[name]
    assert not rebatch.verify(case.original(tmp_path), case.changed(tmp_path)).passed
    assert set(open_models) == {1}


@pytest.mark.parametrize("batch", ["1", "4", "?", "batch"])
@pytest.mark.parametrize(("gain", "passes"), [(1.0, True), (1.001, False)])
def test_a_copy_with_the_same_interface_is_compared(batch, gain, passes, tmp_path):
    case = Case(DENSE, LAYER + "y = Identity(t)", LAYER + "y = Mul(t, gain)")
    case.constants = {"w": weights(6, 5), "gain": gain}
    files = case.twin(tmp_path, batch), case.changed(tmp_path, batch)
    check = verifier.run_same(*files, VerifySettings())
    assert check.passed == passes
    assert not passes or (len(check.sizes) > 1) == (batch == "batch")


@pytest.mark.parametrize(
    "name", ["state drifts by a factor", "coins of another chance", "output transposed"]
)
def test_a_fixed_copy_gets_every_check_and_a_replay(name, tmp_path, command):
    case, rows = FAULTS[name], tmp_path / "rows.npz"
    original, changed = case.original(tmp_path), case.changed(tmp_path, "1")
    assert verifier.run_same(original, case.twin(tmp_path, "1"), VerifySettings()).passed
    mismatch = verifier.run_same(original, changed, VerifySettings(), rows).mismatch
    status, lines = command("verify", original, changed, "--replay", rows)
    assert status == 1
    assert f"output {mismatch.output!r}" in lines[-1]


def test_a_copy_must_keep_its_input_shapes(tmp_path):
    case = Case("(float[B,2] x) => (float[B,2] y)", "y = Mul(x, w)", constants={"w": np.float32(2)})
    check = verifier.run_same(case.original(tmp_path), case.twin(tmp_path, "4"), VerifySettings())
    assert "has the shape [4, 2], not [1, 2]" in check.mismatch.cause


@pytest.mark.parametrize(("original_rank_is_wrong", "passes"), [(False, False), (True, True)])
def test_an_output_must_have_its_declared_rank(original_rank_is_wrong, passes, tmp_path):
    # The axes are computed, so that the runtime cannot refuse the declaration when it loads.
    extra_axis = "a = Mul(x, zero)\n m = Cast<to = 7>(a)\n k = ReduceMax<keepdims = 0>(m)\n"
    extra_axis += "axes = Add(k, v1)\n y = Unsqueeze(x, axes)"
    body = extra_axis if original_rank_is_wrong else "y = Identity(x)"
    case = Case("(float[B,3] x) => (float[B,3] y)", body, extra_axis)
    inputs = {"x": {"low": -1, "high": 1}}
    check = rebatch.verify(case.original(tmp_path), case.changed(tmp_path), inputs=inputs)
    assert check.passed == passes
    assert passes or "but the file declares ['batch', 3]" in check.mismatch.cause
