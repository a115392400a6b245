"""Which changes to a model leave its architecture the same."""

import numpy as np
import onnx
import pytest
from support import policy, weights, with_data_file, write_model

from rebatch.api.sources import architecture_of
from rebatch.files.load import outline
from rebatch.graph.architecture import architecture

BRANCH = "y = If(c) <then_branch = t () => (float[1, 2] a) { %s }, else_branch = e () => (float[1, 2] b) { b = Neg(x) }>"  # noqa: E501
FUNCTION = 'y = custom.f(x) } <domain: "custom", opset_import: ["" : 17]> f (a) => (b) { '

# Each body has a gap, and is followed by two ways to fill it.
SAME = {
    "constant": ("w = Constant<value = float[2] {1, %s}>() y = Mul(x, w)", 2, 3),
    "temperature": ("w = Constant<value_float = %s>() y = Div(x, w)", 0.5, 0.7),
    "list": ("w = Constant<value_floats = [1.0, %s]>() y = Div(x, w)", 0.5, 0.7),
    "attribute": (
        "s = Shape(x) w = ConstantOfShape<value = float[1] {%s}>(s) y = Mul(x, w)",
        2,
        3,
    ),
    "subgraph": (
        "m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m) "
        + BRANCH % "w = Constant<value_float = %s>() a = Mul(x, w)",
        0.5,
        0.7,
    ),
    "before a condition": (
        "w = Constant<value_float = %s>() m = ReduceMax<keepdims = 0>(x) c = Less(m, w) "
        + BRANCH % "a = Abs(x)",
        0.5,
        0.7,
    ),
    "function": (FUNCTION + "w = Constant<value_float = %s>() b = Mul(a, w)", 0.5, 0.7),
    "quantised": (
        "q = Constant<value = int8[2] {1, %s}>() s = Constant<value_float = 0.%s>() "
        "z = Constant<value = int8 {%s}>() w = DequantizeLinear(q, s, z) y = Mul(x, w)",
        (1, 2, 3),
        (4, 5, 6),
    ),
    "int32 bias": (
        "q = Constant<value = int32[1] {%s}>() w = DequantizeLinear(q, one) y = Add(x, w)",
        7,
        9,
    ),
    "names": ("[%s] %s = Abs(x) y = Neg(%s)", ("n1", "a", "a"), ("n2", "b", "b")),
    "order": ("%s %s y = Sub(a, b)", ("a = Abs(x)", "b = Neg(x)"), ("b = Neg(x)", "a = Abs(x)")),
    "merged weights": (
        "b = %s h = Add(x, one) y = Add(h, b)",
        "Identity(one)",
        "Constant<value_float = 2.0>()",
    ),
}
DIFFERENT = {
    "operator": ("y = %s(x)", "Abs", "Neg"),
    "attribute": ("y = Elu<alpha = %s>(x)", 0.5, 0.7),
    "shape": ("w = Constant<value_floats = %s>() y = Mul(x, w)", "[1.0]", "[1.0, 1.0]"),
    "type": ("q = Constant<value = %s {1}>() y = DequantizeLinear(q, one)", "int8", "uint8"),
    "operands": ("a = Abs(x) y = Sub(%s)", "a, x", "x, a"),
    "equal layers": ("a = Mul(x, one) b = Mul(x, two) y = Sub(a, %s)", "a", "b"),
    "result": ("a, b = Split<axis = 1>(x) y = Add(x, %s)", "a", "b"),
    "target": ("s = Constant<value_ints = %s>() y = Reshape(x, s)", "[1, 2]", "[-1, 2]"),
    "axes": ("s = Constant<value_ints = [%s]>() y = ReduceSum(x, s)", 0, 1),
    "int32 bounds": ("s = Constant<value = int32[1] {%s}>() y = Slice(x, s, s)", 0, 1),
    "scales": (
        "f = Constant<value_floats = [1.0, %s]>() s = Mul(f, one) y = Resize(x, , s)",
        2.0,
        3.0,
    ),
    "range": ("n = Constant<value_float = %s>() y = Range(one, n, one)", 3.0, 4.0),
    "trips": (
        "n = Constant<value_int = %s>() y = Loop(n, , x) <body = b (int64 i, bool c, float[1, 2] v)"
        " => (bool d, float[1, 2] u) { d = Identity(c) u = Sin(v) }>",
        3,
        4,
    ),
    "subgraph": ("c = Cast<to = 9>(one) " + BRANCH % "a = %s(x)", "Abs", "Sin"),
    "function": (FUNCTION + "b = %s(a)", "Abs", "Sin"),
}


def hashes(folder, body, *fillings):
    text = "g (float[1, 2] x) => (float[1, 2] y) { " + body + " }"
    stored = {"one": np.array(1, np.float32), "two": np.array(2, np.float32)}
    return {architecture_of(write_model(folder / "m.onnx", text % f, **stored)) for f in fillings}


@pytest.mark.parametrize("case", SAME)
def test_weights_and_names_do_not_count(tmp_path, case):
    assert len(hashes(tmp_path, *SAME[case])) == 1


@pytest.mark.parametrize("case", DIFFERENT)
def test_the_graph_counts(tmp_path, case):
    assert len(hashes(tmp_path, *DIFFERENT[case])) == 2


def test_the_interface_and_the_opset_count(tmp_path):
    text = "g (float[1, %s] %s) => (float[1, 2] y) { y = Sin(%s) }"
    cases = [((2, "x", "x"), 17), ((2, "x", "x"), 18), ((2, "z", "z"), 17), (("n", "x", "x"), 17)]
    found = {architecture_of(write_model(tmp_path / "m.onnx", text % f, v)) for f, v in cases}
    assert len(found) == len(cases)


def test_how_a_file_stores_its_weights_does_not_count(tmp_path):
    model = onnx.load(policy(tmp_path / "plain.onnx"))
    model.producer_name = model.doc_string = "another"
    dense = model.graph.initializer.pop(0)
    values = onnx.numpy_helper.from_array(weights(2), dense.name)
    indices = onnx.numpy_helper.from_array(np.array([0, 5]))
    model.graph.sparse_initializer.add(values=values, indices=indices, dims=dense.dims)
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "sparse.onnx")
    with_data_file(tmp_path / "external.onnx", seed=1)
    assert len({architecture_of(path) for path in tmp_path.glob("*.onnx")}) == 1


def test_large_weights_are_not_read(tmp_path):
    model = outline(with_data_file(tmp_path / "m.onnx"))
    (tmp_path / "weights.bin").unlink()
    assert architecture(model) == architecture_of(policy(tmp_path / "m.onnx"))
