import json

import numpy as np
import onnx_ir as ir
import pytest
from support import constant_output, files_under, policy, run_model, weights, write_model

import rebatch
from rebatch import demo
from rebatch.cli import main
from rebatch.files.save import save
from rebatch.runtime.session import Saving, Session
from rebatch.settings import ConvertSettings
from rebatch.tuning import tuner
from rebatch.tuning.variants import VariantPlan, Variants


def build(source, form, **settings):
    built = Variants(source, ConvertSettings.of(settings)).build(form)
    if built is not None:
        save(built[0], source.with_name("variant.onnx"))
    return built and source.with_name("variant.onnx")


@pytest.mark.parametrize(("opset", "tile"), [(8, 4), (11, 4), (18, 4), (18, 1)])
def test_tiles_take_any_batch_on_any_axis(tmp_path, opset, tile):
    text = """m (float[1, 3] x, float[2, 1, 3] past, float step, float gain) =>
                (float[2, 1, 3] present, float later, float doubled, float[1, 3] x) {
        scaled = Mul(x, gain)  present = Add(past, scaled)
        later = Neg(step)  doubled = Add(gain, gain)
    }"""
    source = write_model(tmp_path / "m.onnx", text, opset)
    check = rebatch.verify(source, build(source, VariantPlan(tile=tile), axes={"gain": "shared"}))
    assert check.passed
    assert [check.axes[name] for name in ("present", "later", "doubled")] == [1, "new", "shared"]


def test_the_runtime_fuses_inside_a_tile(tmp_path):
    text = """m (float[1, 5, 4] x) => (float[1, 5, 4] y) {
        a = Add(x, bias)  y = com.microsoft.Gelu(a)
    }"""
    source = write_model(tmp_path / "m.onnx", text, 13, bias=weights(4))
    Session(build(source, VariantPlan(tile=4)), saving=Saving(tmp_path / "fused.onnx"))
    nodes = ir.load(tmp_path / "fused.onnx").graph.all_nodes()
    assert "BiasGelu" in {node.op_type for node in nodes}


HALF = """m (float16[1, 6] x, float[1, 4] bias) =>
            (float16[1, 4] y, float16[1, 4] hidden, float[1, 4] wide, float16[1, 6] x) {
    hidden = MatMul(x, w)  narrow = Cast<to = 10>(bias)
    y = Add(hidden, narrow)  wide = Cast<to = 1>(y)
}"""


@pytest.mark.parametrize("tile", [None, 4])
def test_a_float16_model_computed_in_float32_keeps_its_interface(tmp_path, tile):
    source = write_model(tmp_path / "m.onnx", HALF, w=weights(6, 4).astype(np.float16))
    variant = build(source, VariantPlan(widened=True, tile=tile))
    assert rebatch.verify(source, variant).passed
    model = ir.load(variant)
    assert [(v.name, v.dtype) for v in model.graph.outputs] == [
        (v.name, v.dtype) for v in ir.load(source).graph.outputs
    ]
    product = next(node for node in model.graph.all_nodes() if node.op_type == "MatMul")
    assert product.inputs[1].dtype == ir.DataType.FLOAT


@pytest.mark.parametrize(
    "text",
    [
        "m (float[1, 3] x) => (float[1, 3] y) { y = Relu(x) }",
        "m (float16[1, 3] x) => (float16[1, 3] y) { y = RandomNormalLike<dtype = 10>(x) }",
        """m (float16[1, 3] x, bool c) => (float16[1, 3] y) {
            n = Neg(x)
            y = If(c) <then_branch = a () => (float16[1, 3] p) { p = Abs(n) },
                       else_branch = b () => (float16[1, 3] q) { q = Neg(n) }>
        }""",
    ],
    ids=["float32", "a named type", "a subgraph"],
)
def test_models_without_a_float32_variant(tmp_path, text):
    assert build(write_model(tmp_path / "m.onnx", text), VariantPlan(widened=True)) is None


STACK = "a = MatMul(x, w0)  b = MatMul(x, w1)  stack = Concat<axis = 0>(a, b)"
ONE_HOT = "hot = OneHot(mode, two, values)"
SELECTIONS = {
    "weighted sum": f"{STACK} {ONE_HOT} gate = Transpose(hot)  "
    "p = Mul(stack, gate)  y = ReduceSum(p, zero)",
    "product": f"{STACK} {ONE_HOT} y = MatMul(hot, stack)",
    "gather": f"{STACK} y = Gather(stack, mode)",
    "where": f"{STACK} c = Equal(mode, zero)  y = Where(c, a, b)".replace(
        "stack = Concat<axis = 0>(a, b)", ""
    ),
    "gates": f"a = MatMul(x, w0)  b = MatMul(x, w1)  {ONE_HOT} "
    "g, h = Split<axis = 1>(hot)  p = Mul(a, g)  q = Mul(h, b)  y = Add(p, q)",
}


def selecting(path, body, second=None):
    text = f"m (float[1, 6] x, int64[1] mode) => (float[1, 4] y) {{ {body} }}"
    constants = {"two": np.array(2), "zero": np.array([0]), "values": np.float32([0, 1])}
    return write_model(
        path,
        text,
        w0=weights(6, 4),
        w1=weights(6, 4, seed=1) if second is None else second,
        **constants,
    )


@pytest.mark.parametrize("kind", SELECTIONS)
def test_routing_keeps_the_results(tmp_path, kind):
    source = selecting(tmp_path / "m.onnx", SELECTIONS[kind])
    assert rebatch.verify(
        source, build(source, VariantPlan(routed=True)), inputs={"mode": {"choices": [0, 1]}}
    ).passed


def test_a_nan_in_a_skipped_branch_no_longer_spreads(tmp_path):
    source = selecting(
        tmp_path / "m.onnx", SELECTIONS["weighted sum"], np.full((6, 4), np.nan, np.float32)
    )
    feed = {"x": np.ones((1, 6), np.float32), "mode": np.array([0])}
    assert np.isnan(run_model(source, **feed)[0]).all()
    np.testing.assert_allclose(
        run_model(build(source, VariantPlan(routed=True)), **feed)[0][0],
        weights(6, 4).sum(0),
        rtol=1e-5,
    )


def test_a_branch_with_another_user_is_not_routed(tmp_path):
    body = "a = MatMul(x, w0)  g = Cast<to = 1>(mode)  p = Mul(a, g)  y = Add(p, a)"
    assert build(selecting(tmp_path / "m.onnx", body), VariantPlan(routed=True)) is None


def test_the_encoder_routed_and_tiled(tmp_path):
    source = demo.write("model_encoder", tmp_path / "m.onnx", shrink=64)
    assert rebatch.verify(source, build(source, VariantPlan(routed=True, tile=16))).passed


def test_tune_from_the_command(tmp_path, capsys):
    assert (
        main(["convert", str(policy(tmp_path / "m.onnx")), "--tune", "--batch", "8", "--json"]) == 0
    )
    tuning = json.loads(capsys.readouterr().out)["models"][0]["tuning"]
    assert tuning["batch"] == 8
    assert tuning["kept"] in [variant["name"] for variant in tuning["variants"]]
    assert files_under(tmp_path) == ["m.onnx", "m_batch.onnx"]


def test_a_winner_that_fails_verification_gives_way(tmp_path, monkeypatch):
    body = SELECTIONS["weighted sum"].replace(
        "b = MatMul(x, w1)", "r = Sub(x, x)  n = Div(r, r)  b = MatMul(n, w1)"
    )
    body = body.replace(
        "y = ReduceSum(p, zero)",
        "s = ReduceSum(p, zero)  bad = IsNaN(s)  f = Cast<to = 1>(bad)  "
        "v = MatMul(x, w0)  y = Add(f, v)",
    )
    source = selecting(tmp_path / "m.onnx", body)
    monkeypatch.setattr(
        tuner._Race,
        "_time",
        lambda race, forms, *_, **__: race.seconds.update({f: 2 - f.routed for f in forms}),
    )
    tuned = rebatch.tune(source, tmp_path / "out.onnx", batch=1, threads=1)
    assert tuned.tuning.kept == "plain"
    assert "'routed' failed verification" in tuned.tuning.notes[0]


def test_tune_writes_nothing_that_fails(tmp_path):
    with pytest.raises(rebatch.MismatchError):
        rebatch.tune(constant_output(tmp_path / "m.onnx"), tmp_path / "out.onnx", batch=2)
    assert files_under(tmp_path) == ["m.onnx"]
