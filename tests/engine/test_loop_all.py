"""`loop_all` keeps the original's nodes as they are, and so the runtime's fusions."""

import numpy as np
import onnx
import pytest
from engine.oracle import Batched, Case, F, W, convert, session

SCALED = Case(
    """s = Shape(x); n = Gather(s, i); c = Cast<to=1>(n); r = Sqrt(c); d = Div(x, r)
    p = MatMul(d, w); a = Add(p, x); y = LayerNormalization(a, g, b)""",
    x=F(1, "seq", 24),
    i=2,
    w=W(24, 24),
    g=W(24),
    b=W(24),
)


def test_every_node_is_looped_and_rows_equal_the_optimised_original_bit_for_bit():
    model = SCALED.model()
    batched, rows = Batched(model, loop_all=True), SCALED.rows(5, {})
    assert len(batched.conversion.looped) == len(model.graph.node)
    original = session(model)
    for got, row in zip(batched.run(rows)["y"], rows, strict=True):
        np.testing.assert_array_equal(got, original.run(None, row)[0])


def test_nothing_is_folded_and_stored_shapes_are_kept():
    model = SCALED.model()
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("p", 1, ["u", "v", 24]))
    converted, _ = convert(model, None, loop_all=True)
    (loop,) = (node for node in converted.graph.node if node.op_type == "Loop")
    body = loop.attribute[0].g
    assert "Sqrt" in {node.op_type for node in body.node}
    assert model.graph.value_info[0] in body.value_info


@pytest.mark.parametrize(
    "text",
    [
        "k = Constant<value_float=2.0>(); y = Mul(x, k); y1 = Identity(y)",
        """m = Greater(x, z); n = NonZero(m); p = Transpose(n); a = GatherND(x, p)
        y = ScatterND(z, p, a)""",
    ],
)
def test_rows_match(text):
    case = Case(text, x=F(1, 4), z=W(1, 4))
    model = case.model()
    Batched(model, loop_all=True).compare(session(model), case.rows(3, {}))
