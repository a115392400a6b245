"""Tuning under an error budget. Timings are replaced, and all errors are really measured."""

import contextlib
import itertools
import json

import numpy as np
import pytest
from support import run_model, weights, write_model
from tuning.fake_comparison import comparing, load_variants_once

import rebatch
from rebatch import demo
from rebatch.cli import main
from rebatch.results import Mismatch
from rebatch.transforms.precision import Layer
from rebatch.tuning import confirming, search, tuner
from rebatch.tuning.precision import gains, mixes, sensitivity
from rebatch.tuning.precision.mixes import Option
from rebatch.tuning.steps import tiles
from rebatch.verification import verifier

SPEEDUPS = {None: 1, "int8": 4, "int8_blocks": 2}
WIDTH = 32


def time_variants(monkeypatch, seconds):
    monkeypatch.setattr(search, "best_times", lambda calls, *_: {p: seconds(p) for p in calls})
    monkeypatch.setattr(confirming, "compare", comparing(lambda each: seconds(each.plan)))


@pytest.fixture(autouse=True)
def timings(monkeypatch, low_effort):
    """Each lowered layer saves time, and tiles save a little. The result can be changed."""
    per_layer = {"int8": 0.1, "int8_blocks": 0.06, "tiles": 0.01, "bfloat16": 0.3}

    def seconds(plan):
        saved = sum(per_layer[form] for _, form in plan.lowering)
        saved += per_layer["tiles"] * bool(plan.tile) + per_layer.get(plan.arithmetic[1], 0)
        return 2 - saved

    time_variants(monkeypatch, seconds)
    load_variants_once(monkeypatch)
    monkeypatch.setattr(gains, "compare", comparing(lambda form: 1 / SPEEDUPS[form]))
    for module in (tuner, confirming):
        monkeypatch.setattr(module, "own_cpus", contextlib.nullcontext)
    monkeypatch.setattr(tiles, "_SIZES", (4,))
    return per_layer


def tune(source, **settings):
    destination = source.with_name("out.onnx")
    return rebatch.tune(source, destination, batch=8, threads=1, seconds=600, **settings)


def forms(tuned):
    return {layer.name: layer.form for layer in tuned.tuning.layers}


def square(count):
    return {f"w{k}": weights(WIDTH, WIDTH, seed=k) for k in range(count)}


def uneven(path):
    """The layer `loud` makes up nearly all of the output, and the two others little."""
    text = f"""m (float[1, {WIDTH}] x) => (float[1, {WIDTH}] y) {{
        loud = MatMul(x, w0)  first = MatMul(x, w1)  a = Tanh(first)  second = MatMul(a, w2)
        quiet = Mul(second, small)  y = Add(loud, quiet) }}"""
    return write_model(path, text, small=np.float32(0.02), **square(3))


def fresh_error(source):
    rows = np.random.default_rng(99).standard_normal((1000, WIDTH), np.float32)
    rebatch.convert(source, source.with_name("plain.onnx"), verify=False)
    want, got = (run_model(source.with_name(f"{n}.onnx"), x=rows)[0] for n in ("plain", "out"))
    return np.quantile(np.abs(got - want).max(1) / np.abs(want).max(1), 0.99)


@pytest.mark.parametrize(
    ("max_error", "loud", "others"),
    [(0.1, "int8", "int8"), (0.003, "float32", "int8"), (1e-5, "float32", "float32")],
)
def test_the_sensitive_layer_is_the_last_to_be_lowered(tmp_path, max_error, loud, others):
    source = uneven(tmp_path / "m.onnx")
    tuned = tune(source, max_error=max_error)
    assert forms(tuned) == {"loud": loud, "first": others, "second": others}
    assert fresh_error(source) <= max_error
    errors = {layer.name: layer.tried[0].error for layer in tuned.tuning.layers}
    assert errors["loud"] > 10 * errors["second"] > 0


def test_without_a_budget_no_precision_is_tried(tmp_path):
    tuning = tune(uneven(tmp_path / "m.onnx")).tuning
    assert (tuning.layers, tuning.notes) == ([], [])
    assert [(v.name, v.error) for v in tuning.variants] == [("plain", None), ("tiles of 4", None)]


def test_a_budget_that_nothing_meets_keeps_float32_and_says_so(tmp_path):
    tuning = tune(uneven(tmp_path / "m.onnx"), max_error=1e-5).tuning
    assert tuning.kept == "plain"
    assert "kept in float32, because no lower precision meets the error budget" in tuning.notes[-1]
    (lowered,) = (variant for variant in tuning.variants if "int8" in variant.name)
    assert lowered.error > 1e-5
    assert lowered.within_budget is False


def test_a_lower_precision_must_clearly_beat_float32_in_the_same_tiles(tmp_path, timings):
    timings |= {"int8": 0.005, "tiles": 1.0}
    tuning = tune(uneven(tmp_path / "m.onnx"), max_error=0.1).tuning
    assert "3 layers in int8, tiles of 4" in [variant.name for variant in tuning.variants]
    assert tuning.kept == "tiles of 4"


@pytest.mark.parametrize(("gain", "holds"), [(1.43, True), (1.02, False), (0.94, False)])
def test_a_lower_precision_is_kept_only_if_its_gain_survives_the_final_comparison(
    tmp_path, monkeypatch, timings, gain, holds
):
    def finally_takes(each):
        return (1 if each.plan.tile else 2) / (gain if each.plan.is_lowered else 1)

    timings |= {"int8": 0.25, "tiles": 1.0}  # the search sees a gain of 4
    monkeypatch.setattr(confirming, "compare", comparing(finally_takes))
    source = uneven(tmp_path / "m.onnx")
    tuning = tune(source, max_error=0.1).tuning
    assert tuning.kept == "3 layers in int8, " * holds + "tiles of 4"
    assert tuning.gain_over_float32 == (pytest.approx(gain) if holds else None)
    assert f"{gain:.2f} times" in " ".join(tuning.notes)
    assert (fresh_error(source) > 1e-5) == holds


def test_precisions_are_tried_however_short_the_time_is(tmp_path):
    source = uneven(tmp_path / "m.onnx")
    tuned = rebatch.tune(source, tmp_path / "out.onnx", threads=1, seconds=1e-6, max_error=0.1)
    assert set(forms(tuned).values()) == {"int8"}


def test_a_winner_that_fails_verification_gives_way_to_a_safer_mix(tmp_path, monkeypatch):
    source = uneven(tmp_path / "m.onnx")
    (variant, *_) = (v for v in tune(source, max_error=0.1).tuning.variants if "int8" in v.name)
    real, calls = verifier.run, itertools.count()

    def fails_once(*arguments):
        result = real(*arguments)
        result.mismatch = result.mismatch if next(calls) else Mismatch(cause="bad luck")
        return result

    monkeypatch.setattr(verifier, "run", fails_once)
    tuned = tune(source, max_error=1.5 * variant.error)
    assert forms(tuned) == {"loud": "float32", "first": "int8", "second": "int8"}
    assert "'3 layers in int8, tiles of 4' failed verification: bad luck" in tuned.tuning.notes[1]


def test_recorded_rows_decide_and_generated_ones_are_named(tmp_path):
    """The recorded rows have a huge column that the model ignores, unlike generated ones."""
    matrix = weights(WIDTH, WIDTH)
    matrix[0] = 0
    text = f"m (float[1, {WIDTH}] x) => (float[1, {WIDTH}] y) {{ y = MatMul(x, w) }}"
    source = write_model(tmp_path / "m.onnx", text, w=matrix)
    rows = np.random.default_rng(0).standard_normal((800, WIDTH), np.float32)
    np.savez(tmp_path / "rows.npz", x=rows * np.float32([1e5, *[1] * (WIDTH - 1)]))
    generated = tune(source, max_error=0.05)
    recorded = tune(source, max_error=0.05, inputs=tmp_path / "rows.npz")
    assert (forms(generated), forms(recorded)) == ({"y": "int8"}, {"y": "float32"})
    assert "generated rows" in generated.tuning.notes[0]
    assert "generated" not in " ".join(recorded.tuning.notes)


@pytest.mark.parametrize(("max_flips", "ahead"), [(None, "float32"), (0.2, "int8")])
def test_a_layer_ahead_of_a_round_is_lowered_only_if_flips_are_allowed(tmp_path, max_flips, ahead):
    text = f"""m (float[1, {WIDTH}] x) => (float[1, {WIDTH}] tokens, float[1, {WIDTH}] y) {{
        ahead = MatMul(x, w0)  tokens = Round(ahead)  y = MatMul(x, w1) }}"""
    source = write_model(tmp_path / "m.onnx", text, **square(2))
    tuned = tune(source, max_error=0.1, max_flips=max_flips)
    assert forms(tuned) == {"ahead": ahead, "y": "int8"}
    assert ("no flips" in (tuned.tuning.layers[0].reason or "")) == (max_flips is None)


def test_an_error_that_adds_up_in_a_state_keeps_its_layer_in_float32(tmp_path):
    row = f"float[1, {WIDTH}]"
    text = f"""m ({row} x, {row} h_in) => ({row} y, {row} h_out) {{
        turned = MatMul(h_in, turn)  push = Mul(x, small)  h_out = Add(turned, push)
        y = MatMul(x, w0) }}"""
    turn = np.linalg.qr(weights(WIDTH, WIDTH, seed=5))[0]
    source = write_model(tmp_path / "m.onnx", text, turn=turn, small=np.float32(0.1), **square(1))
    tuned = tune(source, max_error=0.04)
    assert forms(tuned) == {"turned": "float32", "y": "int8"}
    assert "inside a recurrence" in tuned.tuning.layers[0].reason


def test_a_layer_inside_a_branch_is_measured_and_lowered(tmp_path):
    row = f"float[1, {WIDTH}]"
    text = f"""m ({row} x, bool[1] c) => ({row} y) {{
        y = If(c) <then_branch = a () => ({row} p) {{ p = MatMul(x, w0) }},
                   else_branch = b () => ({row} q) {{ q = Neg(x) }}> }}"""
    tuned = tune(write_model(tmp_path / "m.onnx", text, **square(1)), max_error=0.1)
    assert forms(tuned) == {"p": "int8"}
    assert 0 < tuned.tuning.layers[0].chosen.error < 0.1


def test_lowering_combines_with_routing(tmp_path, monkeypatch):
    time_variants(monkeypatch, lambda plan: 0.5 ** (plan.routed + bool(plan.lowering)))
    source = demo.write("model_encoder", tmp_path / "m.onnx", shrink=64)
    assert tune(source, max_flips=0.5).tuning.kept == "15 layers in int8, routed"


def test_a_float16_model_is_lowered_from_its_float32_form(tmp_path):
    text = f"m (float16[1, {WIDTH}] x) => (float16[1, {WIDTH}] y) {{ y = MatMul(x, w) }}"
    source = write_model(tmp_path / "m.onnx", text, w=weights(WIDTH, WIDTH).astype(np.float16))
    assert list(forms(tune(source, max_error=0.1)).values()) == ["int8"]


def test_openvino_is_tried_in_its_own_bfloat16(tmp_path):
    pytest.importorskip("openvino")
    source = uneven(tmp_path / "m.onnx")
    tuning = tune(source, max_error=0.1, providers="openvino").tuning
    assert (tuning.execution.precision, tuning.layers) == ("bfloat16", [])
    assert fresh_error(source) < 1e-5  # onnxruntime still runs the file in float32


def test_the_command_lists_the_layers(tmp_path, capsys):
    arguments = ["convert", str(uneven(tmp_path / "m.onnx")), "--tune", "--threads", "1"]
    assert main([*arguments, "--max-error", "0.003"]) == 0
    (line,) = (x for x in capsys.readouterr().out.splitlines() if x.startswith("loud"))
    assert "float32 (figures for int8)" in line
    assert "its gain is not worth its error" in line
    assert main([*arguments, "--max-error", "0.003", "--json"]) == 0
    layers = json.loads(capsys.readouterr().out)["models"][0]["tuning"]["layers"]
    assert [layer["form"] for layer in layers] == ["float32", "int8", "int8"]


def test_layers_of_one_shape_are_timed_once(tmp_path, monkeypatch):
    timed = []
    alike = comparing(lambda form: 1)
    monkeypatch.setattr(gains, "compare", lambda sides, _: timed.append(sides) or alike(sides))
    tuning = tune(uneven(tmp_path / "m.onnx"), max_error=0.1).tuning
    assert len(timed) == 1
    assert "no lower form is faster" in tuning.notes[-1]


def test_many_layers_are_measured_in_groups_when_time_is_short():
    layers = [Layer(f"{k}", "MatMul", "x", ("int8",), 1, k < 3, False, False) for k in range(99)]
    measured = []

    class Result:
        def __init__(self, choice, _):
            measured.append({name for name, _ in choice})
            self.typical_error, self.flips = len(choice) ** 0.5, 0

    found = sensitivity.measure_all(Result, [(layer, "int8") for layer in layers], 0)
    assert len(measured) <= 10
    assert {"0", "1", "2"} in measured  # those ahead of a discontinuity stay apart
    assert [each.error for each in found.values()] == pytest.approx([1] * 99)


def test_the_efficient_mixes_are_those_that_trying_all_finds():
    rng = np.random.default_rng(0)
    layers = [
        [Option(f"{k}", form, int(rng.integers(1, 9)), rng.random()) for form in "ab"]
        for k in range(5)
    ]

    def totals(mix):
        return sum(o.saving for o in mix if o), round(sum(o.harm for o in mix if o), 9)

    every = {totals(mix) for mix in itertools.product(*([None, *layer] for layer in layers))}
    unbeaten = {
        (saving, harm)
        for saving, harm in every
        if saving and not any(s >= saving and h < harm for s, h in every)
    }
    found = mixes.efficient([option for layer in layers for option in layer])
    assert list(map(totals, found)) == sorted(unbeaten)


@pytest.mark.parametrize("limit", [-1, 0, 6, 9])
def test_bisection_finds_the_last_item_that_fits(limit):
    assert mixes.last_that_fits(range(10), lambda k: k <= limit) == (None if limit < 0 else limit)
