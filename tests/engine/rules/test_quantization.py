import numpy as np
import pytest
from engine.oracle import (
    NEWEST,
    U8,
    Batched,
    Case,
    F,
    Half,
    Int,
    Pos,
    Rows,
    W,
    operators,
    session,
    table,
)

MS = "com.microsoft"
DYNAMIC = "q, s, p = DynamicQuantizeLinear(x);"
POINT = np.uint8(120)


def weights(*shape):
    return (W(*shape) * 127 + 128).astype(np.uint8)


@table(
    Case(
        "y = QuantizeLinear(x, s, p); y1 = DequantizeLinear(y, s, p)",
        (11, 13, 21),
        x=F(1, 6),
        s=F(low=0.005, high=0.05),
        p=U8(),
    ),
    Case("y = QuantizeLinear(x, s); y1 = DequantizeLinear(y, s)", x=F(1, 6), s=Pos(1)),
    Case("y = QuantizeLinear(x, s, p)", x=F(1, 6), s=0.01, p=Int(low=-9, high=9, dtype=np.int8)),
    Case(
        "y = QuantizeLinear(x, s, p); y1 = DequantizeLinear(y, s, p)",
        (13, 21),
        x=F(1, 2, 3, 1),
        s=[0.1, 0.02],
        p=np.uint8([3, 120]),
    ),
    Case(
        "y = DequantizeLinear<axis=0>(x, s)",
        loops="DequantizeLinear",
        when="s",
        x=U8(2, 3),
        s=Pos(2),
    ),
    Case(
        "y = QuantizeLinear(x, s, p); y1 = DequantizeLinear(y, s, p)",
        (19, 23, 25),
        x=Half(1, 64),
        s=F(low=0.005, high=0.05, dtype=np.float16),
        p=U8(),
    ),
    Case("y = QuantizeLinear<precision=10>(x, s)", (23,), x=Pos(1, 64), s=F(low=0.01, high=0.02)),
    Case("y = QuantizeLinear<output_dtype=3>(x, s)", (21, 25), x=F(1, 6), s=Pos()),
    Case("y = DequantizeLinear<output_dtype=1>(x, s)", (23,), x=U8(1, 6), s=Pos()),
    Case(
        "a = Abs(x); m = ReduceMax<keepdims=0>(a); s = Div(m, top); y = QuantizeLinear(x, s, p);"
        "y1 = DequantizeLinear(y, s, p)",
        (13, 21),
        x=Rows([[0.0] * 8], W(1, 8), [[1, -1, 0.5, -0.5, 0, 2, -2, 0.25]]),
        top=127.0,
        p=np.int8(0),
    ),
    Case(
        "y, y1, y2 = DynamicQuantizeLinear(x)",
        (18, NEWEST),
        x=Rows(
            *([first, *W(63)] for first in (np.inf, -np.inf, 1.0)),
            [np.inf, -np.inf, *W(62)],
            [3e38, -3e38, *W(62)],
            [1e-44] * 64,
        ),
    ),
    Case("y, y1, y2 = DynamicQuantizeLinear(x)", (11, NEWEST), x=F(1, "seq", 3)),
    Case("y, y1, y2 = DynamicQuantizeLinear(x)", x=Rows([0.0, 0], [1.0, 3], [-1.0, -7], [-1.0, 1])),
    Case(
        DYNAMIC + "y = MatMulInteger(q, w, p, z)", (11, 18), x=F(1, 2, 4), w=weights(4, 3), z=POINT
    ),
    Case(
        "y = MatMulInteger(x, w, p, z)",
        loops="MatMulInteger",
        when="w",
        x=U8(4),
        w=U8(4, 3),
        p=U8(),
        z=weights(3),
    ),
    Case("y = MatMulInteger(x, w, p)", x=U8(1, 2, 4), w=U8(2, 4, 3), p=U8(1)),
    Case(
        DYNAMIC + "y = ConvInteger<pads=[1, 1, 1, 1]>(q, w, p, z)",
        (11, 18),
        x=F(1, 2, 3, 3),
        w=weights(3, 2, 2, 2),
        z=POINT,
    ),
    Case(
        "y = QLinearMatMul(x, s, z, w, s, z, t, z)",
        (10, 21),
        x=U8(1, 4),
        w=U8(4, 3),
        s=0.1,
        t=2.0,
        z=POINT,
    ),
    Case(
        "y = QLinearConv(x, s, z, w, s, z, t, z)",
        x=U8(1, 2, 3, 3),
        w=weights(3, 2, 2, 2),
        s=0.1,
        t=2.0,
        z=POINT,
    ),
    Case(
        f"y = {MS}.DynamicQuantizeMatMul(x, w, s, z, b)",
        x=F(1, 2, 4),
        w=weights(4, 3),
        s=[0.01, 0.02, 0.03],
        z=weights(3),
        b=W(3),
    ),
    Case(
        DYNAMIC + f"y = {MS}.MatMulIntegerToFloat(q, w, s, t, p, z)",
        x=F(1, 4),
        w=weights(4, 3),
        t=0.01,
        z=POINT,
    ),
    Case(
        f"y = {MS}.MatMulIntegerToFloat(x, w, s, t, p, z, b)",
        x=U8(1, 2, 4),
        w=weights(4, 3),
        s=0.1,
        t=[0.01, 0.02, 0.03],
        p=POINT,
        z=weights(3),
        b=W(3),
    ),
)
def test_rows_match(case, opset):
    case.check(opset)


@pytest.mark.parametrize("count", [1, 2, 9])
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_an_infinite_input_does_not_become_a_plausible_result(value, count):
    layer = f"{MS}.DynamicQuantizeMatMul"
    case = Case(
        f"h = {layer}(x, w, s, z); r = Relu(h); y = {layer}(r, w, s, z)",
        x=F(1, 64),
        w=weights(64, 64),
        s=0.01,
        z=POINT,
    )
    model, rows = case.model(), case.rows(count, {})
    rows[-1]["x"][0, 5] = value
    batched = Batched(model)
    assert not np.isfinite(batched.run(rows)["y"][-1]).any()
    batched.compare(session(model, optimise=False), rows)


def dynamic_layer(x, w, z, scale=0.01, more=""):
    """A layer as `quantize_dynamic` writes it."""
    text = "i = MatMulInteger(q, w, p, z); f = Cast<to=1>(i); m = Mul(s, t); u = Mul(f, m);"
    text += "y = Add(u, b);" + more
    return Case(DYNAMIC + text, (11, 13, NEWEST), x=x, w=w, z=z, t=scale, b=W(w.shape[1]))


def signed(*shape):
    return (W(*shape) * 60).astype(np.int8)


@table(
    dynamic_layer(F(1, 8), signed(8, 5), np.int8(0)),
    dynamic_layer(F(7), signed(7, 5), np.int8(3)),
    dynamic_layer(F(1, "seq", 9), signed(9, 3), np.zeros(3, np.int8), [0.01, 0.02, 0.03]),
    dynamic_layer(F(3, 1, 8), weights(8, 3), np.uint8([90, 128, 200]), [0.01, 0.02, 0.03]),
    dynamic_layer(Rows([[0.0] * 4], [[-1.0, -2, -3, -4]], W(1, 4)), signed(4, 1), np.int8(0)),
)
def test_a_dynamically_quantised_layer_stays_one_exact_product(case, opset):
    batched = case.check(opset)
    found = operators(batched.model)
    assert found.count("MatMulIntegerToFloat") == 1 and "MatMulInteger" not in found
    original, rows = session(case.model(opset), optimise=False), case.rows(9, {})
    for row, result in zip(rows, batched.run(rows)["y"], strict=True):
        assert np.array_equal(result, original.run(None, row)[0])


@table(
    dynamic_layer(F(1, 200), np.full((200, 3), 64, np.int8), np.int8(0)),  # too large a sum
    dynamic_layer(F(1, 8), weights(8, 3), np.uint8(0)),  # no level can cancel the others
    dynamic_layer(F(1, 8), signed(8, 3), np.int8(0), more="y1 = Neg(i)"),
)
def test_other_integer_products_subtract_the_zero_point_afterwards(case, opset):
    assert "MatMulInteger" in operators(case.check(opset).model)


def test_layers_that_share_quantised_weights_keep_one_copy():
    layer = f"{MS}.DynamicQuantizeMatMul"
    case = Case(
        f"y = {layer}(x, w, s); y1 = {layer}(y, w, s)", x=F(1, 32), w=signed(32, 32), s=0.01
    )
    assert sum(len(t.dims) == 2 for t in case.check().model.graph.initializer) == 1


def test_a_dynamically_quantised_layer_takes_an_empty_batch():
    batched = Batched(dynamic_layer(F(1, 8), signed(8, 5), np.int8(0)).model())
    assert batched.session.run(None, {"x": np.zeros((0, 8), np.float32)})[0].shape == (0, 5)
