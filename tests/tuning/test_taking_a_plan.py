"""A model takes the plan that was tuned for another with the same graph."""

import contextlib
import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import weights, write_model
from tuning.fake_comparison import comparing

from rebatch.api.tune import retune_file, tune_file
from rebatch.benchmark import exclusive
from rebatch.report import terminal
from rebatch.results import Execution, Mismatch, Tuning, Variant, VariantPlan
from rebatch.settings import TuneSettings
from rebatch.signature.metadata import Signature
from rebatch.tuning import confirming, search, tuner
from rebatch.tuning.precision import gains
from rebatch.tuning.steps import tiles
from rebatch.verification import effort, verifier

WIDTH = 32
TILED = VariantPlan(tile=4)


@pytest.fixture(autouse=True)
def no_timing(monkeypatch, low_effort):
    for module, name in [(search, "best_times"), (confirming, "compare"), (gains, "compare")]:
        monkeypatch.setattr(module, name, None)
    for module in (exclusive, tuner, confirming):
        monkeypatch.setattr(module, "own_cpus", None)


def settings_with(**more):
    return TuneSettings.of({"tune": {"batch": 8, "seconds": 600}, "threads": 1} | more)


def checkpoint(path, seed=0, loud=0.02, names=("p", "q", "r"), **replaced):
    """The two last layers have the weight `loud` in the output, and the first has little."""
    p, q, r = names
    text = f"""m (float[1, {WIDTH}] x) => (float[1, {WIDTH}] y) {{
        {p} = MatMul(x, w0)  {q} = MatMul(x, w1)  a = Tanh({q})  {r} = MatMul(a, w2)
        scaled = Mul({r}, loud)  b = Add({p}, scaled)  y = Add(b, x) }}"""
    stored = {f"w{k}": weights(WIDTH, WIDTH, seed=seed + k) for k in range(3)}
    stored["w0"] *= 0.01
    return write_model(path, text, loud=np.float32(loud), **stored | replaced)


def stored(plan, provider="cpu", kept=None):
    kept = kept or str(plan)
    return Tuning(
        batch=8,
        threads=1,
        kept=kept,
        plan=plan,
        execution=plan.execution or Execution(provider=provider),
        variants=[Variant(name=kept, rows_per_s=5, error=0.5, within_budget=True)],
        gain_over_plain=2,
    )


def take(source, tuning, **settings):
    read_back = Tuning.model_validate_json(tuning.model_dump_json())
    assert read_back.plan == tuning.plan
    path = source.with_name("out.onnx")
    tuned = retune_file(source, path, settings_with(**settings), read_back)
    assert tuned.verification.passed
    model = ir.load(path)
    assert Signature.read(model.metadata_props, path).execution == tuned.tuning.execution
    return tuned.tuning, [node.op_type for node in model.graph.all_nodes()]


@pytest.fixture(scope="module")
def in_int8(tmp_path_factory):
    """A real tuning, with made-up timings, that lowers all three layers and runs in tiles."""

    def seconds(plan):
        return 2 - 0.3 * len(plan.lowering) - 0.2 * bool(plan.tile)

    source = checkpoint(tmp_path_factory.mktemp("first") / "m.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(effort, "DEFAULT", 0.1)
        patch.setattr(search, "best_times", lambda calls, *_: {p: seconds(p) for p in calls})
        patch.setattr(confirming, "compare", comparing(lambda each: seconds(each.plan)))
        patch.setattr(gains, "compare", comparing(lambda form: 0.25 if form == "int8" else 1))
        patch.setattr(tiles, "_SIZES", (4,))
        for module in (tuner, confirming):
            patch.setattr(module, "own_cpus", contextlib.nullcontext)
        tuned = tune_file(source, source.with_name("out.onnx"), settings_with(max_error=0.005))
    assert tuned.tuning.kept == "3 layers in int8, tiles of 4"
    return tuned.tuning


@pytest.mark.parametrize(
    "plan", [VariantPlan(), TILED, VariantPlan(execution=Execution(shares=True, tile=2))], ids=str
)
def test_the_plan_and_its_timings_are_taken_but_not_its_errors(tmp_path, plan):
    tuning, operators = take(checkpoint(tmp_path / "m.onnx"), stored(plan), threads=2)
    assert (tuning.kept, tuning.plan, tuning.notes) == (str(plan), plan, [])
    assert (tuning.variants, tuning.gain_over_plain) == ([Variant(name=str(plan), rows_per_s=5)], 2)
    assert ("Loop" in operators) == bool(plan.tile)


def test_a_fused_plan_is_taken(tmp_path):
    text = "m (float[1, 3, 4] x) => (float[1, 3, 5] y) { p = MatMul(x, w)  y = Add(p, b) }"
    source = write_model(tmp_path / "m.onnx", text, w=weights(4, 5), b=weights(5))
    tuning, operators = take(source, stored(VariantPlan(fused=True)))
    assert (tuning.kept, "Gemm" in operators) == ("fused", True)


def test_a_plan_that_does_not_apply_gives_way_to_plain_without_timings(tmp_path):
    tuning, _ = take(checkpoint(tmp_path / "m.onnx"), stored(VariantPlan(routed=True)))
    assert (tuning.kept, tuning.variants, tuning.gain_over_plain) == ("plain", [], None)
    assert "does not apply" in tuning.notes[0]


def test_a_plan_that_fails_verification_gives_way_to_plain(tmp_path, monkeypatch):
    real = verifier.run

    def fails_in_tiles(source, path, *more):
        result = real(source, path, *more)
        if any(node.op_type == "Loop" for node in onnx.load(path).graph.node):
            result.mismatch = Mismatch(cause="it differs")
        return result

    monkeypatch.setattr(verifier, "run", fails_in_tiles)
    tuning, operators = take(checkpoint(tmp_path / "m.onnx"), stored(TILED))
    assert (tuning.kept, "Loop" in operators) == ("plain", False)
    assert "'tiles of 4' failed verification: it differs" in tuning.notes[0]


def test_a_tuning_that_was_stored_without_its_plan_opens(tmp_path):
    fields = json.loads(stored(TILED).model_dump_json(exclude={"plan", "retried"}))
    tuning, _ = take(checkpoint(tmp_path / "m.onnx"), Tuning.model_validate(fields))
    assert tuning.kept == "plain"
    assert "not stored" in tuning.notes[0]


def test_timings_of_a_file_with_more_loops_are_not_taken(tmp_path):
    other = stored(TILED).model_copy(update={"retried": True})
    tuning, _ = take(checkpoint(tmp_path / "m.onnx"), other)
    assert (tuning.kept, tuning.variants, tuning.gain_over_plain) == (other.kept, [], None)


def test_int8_is_taken_by_layers_with_other_names(tmp_path, in_int8):
    source = checkpoint(tmp_path / "m.onnx", seed=10, names=("r", "other", "p"))
    tuning, operators = take(source, in_int8, max_error=0.005)
    assert (tuning.kept, tuning.gain_over_float32) == (in_int8.kept, in_int8.gain_over_float32)
    assert tuning.plan.lowering == (("r", "int8"), ("other", "int8"), ("p", "int8"))
    assert operators.count("MatMulIntegerToFloat") == 3
    assert {form.error for layer in tuning.layers for form in layer.tried} == {None}
    assert tuning.measures == []


@pytest.mark.parametrize(
    ("changes", "kept", "forms"),
    [
        ({"loud": 5}, "1 layer in int8, tiles of 4", ["int8", "float32", "float32"]),
        ({"loud": 5, "w0": 5 * weights(WIDTH, WIDTH)}, "tiles of 4", ["float32"] * 3),
    ],
)
def test_weights_beyond_the_budget_lower_fewer_layers(tmp_path, in_int8, changes, kept, forms):
    source = checkpoint(tmp_path / "m.onnx", seed=10, **changes)
    tuning, operators = take(source, in_int8, max_error=0.005)
    assert (tuning.kept, [layer.form for layer in tuning.layers]) == (kept, forms)
    assert operators.count("MatMulIntegerToFloat") == forms.count("int8")
    assert (tuning.variants, tuning.gain_over_float32) == ([], None)
    assert "inside the error budget" in tuning.notes[0]


def test_no_precision_is_lowered_without_a_budget(tmp_path, in_int8):
    assert take(checkpoint(tmp_path / "m.onnx"), in_int8)[0].kept == "tiles of 4"


def test_other_layers_than_those_of_the_plan_stay_in_float32(tmp_path, in_int8):
    other = in_int8.model_copy(update={"layers": in_int8.layers[:2]})
    tuning, _ = take(checkpoint(tmp_path / "m.onnx"), other, max_error=0.005)
    assert tuning.kept == "tiles of 4"
    assert "not those of the plan" in tuning.notes[0]


@pytest.mark.parametrize(
    ("providers", "kept"),
    [(["cpu", "openvino"], "tiles of 4, on openvino"), (["cpu"], "plain")],
)
def test_the_provider_of_the_plan_is_taken_if_it_is_allowed(tmp_path, providers, kept):
    pytest.importorskip("openvino")
    other = stored(TILED, "openvino", "tiles of 4, on openvino")
    tuning, _ = take(checkpoint(tmp_path / "m.onnx"), other, providers=providers)
    assert (tuning.kept, tuning.execution.provider) == (kept, providers[-1])


def test_a_providers_own_precision_is_judged_too(tmp_path):
    pytest.importorskip("openvino")
    plan = VariantPlan(execution=Execution(provider="openvino", precision="bfloat16"))
    other = stored(plan, kept="bfloat16 arithmetic, on openvino")
    source = checkpoint(tmp_path / "m.onnx")
    assert take(source, other, providers="openvino", max_error=0.1)[0].kept == other.kept
    tuning, _ = take(source, other, providers="openvino", max_error=1e-9)
    assert (tuning.kept, tuning.execution.precision) == ("plain, on openvino", "float32")


def test_the_originals_own_graph_is_kept_again(tmp_path):
    source = write_model(tmp_path / "m.onnx", "m (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }")
    other = stored(VariantPlan(), kept="the original's own graph")
    tuning, operators = take(source, other, loop_all=True)
    assert (tuning.kept, operators) == (other.kept, ["Neg"])


def test_the_plan_is_built_again_with_loops_after_a_mismatch(tmp_path, monkeypatch):
    real = verifier.run

    def needs_a_loop(source, path, *more, **named):
        result = real(source, path, *more, **named)
        if all(node.op_type not in ("Loop", "Scan") for node in onnx.load(path).graph.node):
            result.mismatch = Mismatch(cause="it differs", batch=2)
        return result

    monkeypatch.setattr(verifier, "run", needs_a_loop)
    plan = VariantPlan(execution=Execution(shares=True))
    tuning, _ = take(checkpoint(tmp_path / "m.onnx"), stored(plan), threads=2)
    assert (tuning.kept, tuning.retried, tuning.gain_over_plain) == ("shares", True, None)


@pytest.mark.parametrize("loud", [0.02, 5])
def test_a_taken_plan_can_be_shown(tmp_path, in_int8, capsys, loud):
    tuning, _ = take(checkpoint(tmp_path / "m.onnx", loud=loud), in_int8, max_error=0.005)
    terminal.show_tuning(tuning)
    assert f"Kept: {tuning.kept}" in capsys.readouterr().out
