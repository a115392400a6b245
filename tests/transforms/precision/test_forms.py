import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir
import pytest
from engine.oracle import NEWEST, Case, F, W, operators, session, table
from transforms.precision.lowered import Lowered, analysed, draw

from rebatch.engine.transform import Transform
from rebatch.errors import ModelError
from rebatch.files.load import load
from rebatch.settings import ConvertSettings
from rebatch.transforms.precision import OPSET, apply_forms, find_layers

INTEGER_FORMS = ["int8", "int8_blocks"]
MLP = Case(
    "h = Gemm<transB=1>(x, w, b); r = Relu(h); y = Gemm(r, v, c)",
    x=F(1, 70),
    w=W(48, 70),
    b=W(48),
    v=W(48, 5),
    c=W(5),
)


@pytest.mark.parametrize("form", [*INTEGER_FORMS, "float16"])
@table(
    Case("y = Gemm(x, w, b)", (7, 11, 13, NEWEST), x=F(1, 33), w=W(33, 6), b=W(6)),
    Case("y = Gemm<alpha=0.5, beta=3.0, transB=1>(x, w, b)", x=F(1, 8), w=W(6, 8), b=W(1, 6)),
    Case("y = Gemm<transA=1, beta=2.0>(x, w, b)", x=F(8, 3), w=W(8, 6), b=W(3, 1)),
    Case("y = Gemm<beta=0.0>(x, w, b)", x=F(1, 8), w=W(8, 6), b=W(6)),
    Case("y = Gemm(x, w, b)", x=F(1, 8), w=W(8, 6), b=2.0),
    Case("y = Gemm<beta=-1.0>(x, w, x)", x=F(1, 8), w=W(8, 8)),
    Case("y = Gemm(w, x, b)", x=F(8, 1), w=W(6, 8), b=W(6, 1)),
    Case("y = Gemm<transA=1, transB=1>(w, x, b)", x=F(6, 8), w=W(8, 6), b=W(6)),
    Case("h = MatMul(x, w); y = Add(b, h)", x=F(1, "seq", 8), w=W(8, 6), b=W(6)),
    Case("y = MatMul(x, w); y1 = Add(y, b)", x=F(8), w=W(8, 6), b=W(6)),
    Case("h = MatMul(x, w); g = MatMul(x, v); y = Add(g, h)", x=F(1, 8), w=W(8, 6), v=-W(8, 1)),
    Case("y = MatMul(w, x)", x=F(8), w=W(6, 8)),
    Case("h = MatMul(w, x); y = Add(h, b)", x=F(1, 8, 6), w=W(6, 8), b=W(6)),
    Case("t = Transpose(w); y = MatMul(x, t)", x=F(1, 200), w=W(6, 200)),
    Case("t = Cast<to=1>(w); y = MatMul(x, t)", x=F(1, 200), w=W(200, 6).astype(np.float16)),
    Case("w = Constant<value=float[2, 2] {1, -2, 3, 4}>(); y = MatMul(x, w)", x=F(1, 2)),
    Case("y = MatMul(x, w)", x=F(1, 8), w=W(8, 3) * np.float32([1, 0, 1e-3])),
    Case(
        "y = If<then_branch = a () => (float[1, 8] p) { p = MatMul(x, w) },"
        " else_branch = b () => (float[1, 8] q) { n = Neg(x) q = MatMul(n, w) }>(c)",
        x=F(1, 8),
        w=W(8, 8),
        c=np.array(True),
    ),
)
def test_a_lowered_product_is_close_to_the_original(case, opset, form):
    lowered = Lowered(case.model(opset), form)
    onnx.checker.check_model(lowered.one_row)
    assert lowered.error(draw(case)) < (0.002 if form == "float16" else 0.015)
    if form != "float16":
        assert not {"MatMul", "Gemm"} & set(operators(lowered.model))


@table(
    Case("y = Conv<pads=[1, 1, 1, 1]>(x, w, b)", x=F(1, 32, 5, 4), w=W(64, 32, 3, 3), b=W(64)),
    Case("y = Conv(x, w)", x=F(2, 256, 2, 3), w=W(64, 256, 1, 1)),
    Case("y = Conv<strides=[2, 2]>(x, w)", x=F(1, 256, 3, 4), w=W(64, 256, 1, 1)),
    Case(
        "r = Relu(x); y = Conv<pads=[0, 2, 1, 0], strides=[2, 1], dilations=[1, 2]>(r, w)",
        x=F(1, 48, 6, 5),
        w=W(64, 48, 3, 2),
    ),
    Case('y = Conv<auto_pad="SAME_UPPER">(x, w)', x=F(1, 64, 7), w=W(64, 64, 4)),
    Case('y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)', x=F(1, 64, 7), w=W(64, 64, 4)),
    Case('y = Conv<auto_pad="VALID">(x, w)', x=F(1, 32, 3, 2, 4), w=W(64, 32, 2, 2, 2)),
    Case(
        "b = ReduceMax<axes=[0, 2], keepdims=0>(x); y = Conv(x, w, b)",
        (13,),
        x=F(1, 64, 7),
        w=W(64, 64, 4),
    ),
)
@pytest.mark.parametrize("calibrated", [False, True])
def test_an_int8_convolution_is_close_to_the_original(case, opset, calibrated):
    rows = draw(case)
    calibration = {"y": draw(case, 20)} if calibrated else None
    lowered = Lowered(case.model(opset), "int8_convolution", calibration)
    assert "Conv" not in operators(lowered.model)
    assert lowered.error(rows) < 0.015
    crowded = np.concatenate([rows, 1e6 * rows[:1], np.nan * rows[:1]])
    results = lowered.run(crowded)
    assert np.array_equal(results[:-2], lowered.run(rows))
    assert "Relu" in case.text or np.isnan(results[-1]).all()


@pytest.mark.parametrize("form", INTEGER_FORMS)
def test_a_row_is_the_same_alone_and_beside_any_neighbour(form):
    lowered, rows = Lowered(MLP.model(), form), draw(MLP, 11)
    rows[3] *= 1e6
    rows[5, 0, 2] = np.nan
    alone = session(lowered.one_row)
    expected = np.stack([alone.run(None, {"x": row})[0] for row in rows])
    np.testing.assert_allclose(lowered.run(rows), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("form", INTEGER_FORMS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_never_gives_a_number(form, value):
    case = Case("y = Gemm(x, w, b)", x=F(1, 37), w=W(37, 5), b=W(5))
    rows = draw(case, 38)
    rows[np.arange(37), 0, np.arange(37)] = value  # kernels treat the ends of a row differently
    results = Lowered(case.model(), form).run(rows)
    assert not np.isfinite(results[:-1]).any() and np.isfinite(results[-1]).all()


SILU = "g = Sigmoid(h); a = Mul(g, h)"


@pytest.mark.parametrize(
    ("activation", "sums"),
    [
        *((f"a = {name}(h)", 1) for name in ("Relu", "Elu", "Tanh", "Sigmoid")),
        (SILU, 1),
        ("g = Sigmoid(x); a = Mul(g, h)", 2),
        ("g = Abs(h); a = Log(g)", 2),
    ],
)
def test_a_layer_after_an_activation_learns_of_nan_without_a_sum(activation, sums):
    text = f"h = Gemm(x, w, b); {activation}; y = MatMul(a, v)"
    case = Case(text, x=F(1, 37), w=W(37, 37), b=W(37), v=W(37, 5))
    lowered, rows = Lowered(case.model(), "int8"), draw(case)
    assert list(operators(lowered.model)).count("ReduceSum") == sums
    ordinary = lowered.run(rows)
    rows[:3, 0, 5] = np.nan, np.inf, -np.inf
    results = lowered.run(rows)
    assert np.isnan(results[:3]).all() and np.isnan(lowered.expected(rows[:1])).all()
    assert np.array_equal(results[3:], ordinary[3:]) and np.isfinite(ordinary).all()


@pytest.mark.parametrize(("activation", "sign"), [(SILU, 1), (SILU, -1), ("a = Relu(h)", 1)])
def test_an_overflow_between_two_layers_gives_nan(activation, sign):
    w = W(37, 37) / 100
    w[np.arange(37), np.arange(37)] = sign * 1e10
    case = Case(f"h = MatMul(x, w); {activation}; y = MatMul(a, v)", x=F(1, 37), w=w, v=W(37, 5))
    rows = np.eye(37, dtype=np.float32)[:, None] * np.float32(1e30)
    assert np.isnan(Lowered(case.model(), "int8").run(rows)).all()


@pytest.mark.parametrize("form", INTEGER_FORMS)
@pytest.mark.parametrize("size", [0, 1e-44])
def test_a_row_of_zeros_gives_the_bias(form, size):
    case = Case("y = Gemm(x, w, b)", x=F(1, 37), w=W(37, 5), b=W(5))
    results = Lowered(case.model(), form).run(draw(case, 2) * np.float32(size))
    assert np.array_equal(results[0, 0], W(5))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_error_does_not_depend_on_the_size_of_a_row(size):
    case = Case("y = MatMul(x, w)", x=F(1, 37), w=W(37, 5))
    lowered, rows = Lowered(case.model(), "int8"), draw(case)
    np.testing.assert_allclose(lowered.run(rows * size) / size, lowered.run(rows), atol=1e-4)


@pytest.mark.parametrize("form", [*INTEGER_FORMS, "float16"])
def test_shared_weights_are_stored_once(form):
    case = Case("h = MatMul(x, w); t = Tanh(h); y = MatMul(t, w)", x=F(1, 32), w=W(32, 32))
    assert sum(np.prod(t.dims) >= 1024 for t in Lowered(case.model(), form).matrices()) == 1


def test_a_layer_that_is_not_chosen_keeps_a_shared_weight_in_float32():
    case = Case("y = MatMul(x, w); y1 = MatMul(x, w)", x=F(1, 32), w=W(32, 32))
    transform, row = analysed(case.model()), case.rows(1, {})[0]
    apply_forms(transform.model, [("y", "int8")])
    rounded, kept = session(ir.to_proto(transform.model)).run(None, row)
    assert np.array_equal(kept, session(case.model()).run(None, row)[1])
    assert not np.array_equal(rounded, kept)


def test_weights_in_a_data_file_are_lowered(tmp_path):
    onnx.save(MLP.model(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    transform = Transform(load(tmp_path / "m.onnx").model, ConvertSettings(), OPSET)
    apply_forms(transform.model, [("h", "int8"), ("y", "int8")])
    row = MLP.rows(1, {})[0]
    found = session(ir.to_proto(transform.model)).run(None, row)[0]
    assert np.array_equal(found, Lowered(MLP.model(), "int8").run(row["x"][None])[0])


@pytest.mark.parametrize("form", ["float16", "bfloat16"])
def test_neighbouring_16_bit_layers_have_no_casts_between_them(form):
    case = Case(
        "h = MatMul(x, w); a = Add(h, b); s = Sigmoid(a); m = Mul(a, s); g = MatMul(m, w);"
        "p = Softmax(g); k = MatMul(p, w); y = Tanh(k)",
        x=F(1, 8),
        w=W(8, 8),
        b=W(8),
    )
    lowered = Lowered(case.model(), form)
    onnx.checker.check_model(lowered.model, full_check=True)
    assert " ".join(operators(lowered.model)) == (
        "Cast MatMul Add Sigmoid Mul MatMul Cast Softmax Cast MatMul Cast Tanh"
    )
    assert [t.data_type for t in lowered.matrices()] == [ir.DataType[form.upper()]]
    rows = draw(case)  # the CPU provider has no bfloat16 kernels
    (found,) = onnx.reference.ReferenceEvaluator(lowered.model).run(None, {"x": rows[:, 0]})
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, lowered.expected(rows)[:, 0], atol=0.02)


def test_layers_say_what_they_cost_and_what_follows_them():
    case = Case(
        "a = MatMul(x, w); y = Round(a); b = MatMul(x, w); c = MatMul(h, w); y1 = Add(b, c);"
        "y2 = MatMul(y1, w)",
        x=F(1, 3, 8),
        h=F(1, 3, 8),
        w=W(8, 8),
    )
    layers = find_layers(analysed(case.model()).model, {"y1": "h"})
    assert [(x.name, x.input, x.before_discontinuity, x.recurrent) for x in layers] == [
        ("a", "x", True, False),
        ("b", "x", False, False),
        ("c", "h", False, True),
        ("y2", "y1", False, False),
    ]
    assert {x.multiply_adds for x in layers} == {3 * 64}


@pytest.mark.parametrize(
    ("case", "forms"),
    [
        (Case("y = MatMul(x, x)", x=F(1, 4, 4)), []),
        (Case("y = MatMul(x, w)", x=F(1, 2), w=[[np.inf], [1.0]]), []),
        (Case("y = MatMul(x, w)", x=F(1, 2, dtype=np.float64), w=np.ones((2, 2))), []),
        (Case("y = MatMul(x, w)", x=F(1, 2), w=[[1e5], [1.0]]), [*INTEGER_FORMS, "bfloat16"]),
        (Case("y = Conv(x, w)", x=F(1, 3, 4), w=W(8, 3, 3)), ["float16"]),
        (Case("y = Conv(x, w)", x=F(1, 64, "seq"), w=W(64, 64, 4)), ["float16"]),
        (Case("y = Conv<group=2>(x, w)", x=F(1, 128, 4), w=W(64, 64, 4)), ["float16"]),
    ],
)
def test_only_forms_that_can_hold_a_layer_are_offered(case, forms):
    assert [f for x in find_layers(analysed(case.model()).model) for f in x.forms] == forms


def test_a_wrong_choice_or_recording_is_named():
    with pytest.raises(ModelError, match="no layer 'r' that can be computed in int8"):
        apply_forms(analysed(MLP.model()).model, [("h", "int8"), ("r", "int8")])
    with pytest.raises(ModelError, match="'h' takes 70 channels"):
        apply_forms(analysed(MLP.model()).model, [("h", "int8")], {"h": W(20, 9)})
