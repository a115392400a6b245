"""What a conversion keeps of the model as a whole."""

import numpy as np
import onnx
import pytest
from engine.oracle import EVERY, Batched, Case, F, Str, W, convert, operators, session

import rebatch

HEADER = '<ir_version: 10, opset_import: ["": 18]>'


def sizes(value):
    return [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]


def test_names_sizes_and_metadata_are_kept():
    case = Case("y1 = Neg(x); y = Abs(a)", x=F(1, "seq", 3), a=F(2), declared={"y1": [1, "seq", 3]})
    model = case.model()
    model.producer_name, model.doc_string, model.model_version = "maker", "about", 4
    model.graph.input[0].doc_string = "the signal"
    onnx.helper.set_model_props(model, {"rate": "50"})
    batched, _ = convert(model)
    assert [(v.name, sizes(v)) for v in (*batched.graph.input, *batched.graph.output)] == [
        ("x", ["batch", "seq", 3]),
        ("a", ["batch", 2]),
        ("y1", ["batch", "seq", 3]),
        ("y", ["batch", 2]),
    ]
    for field in ("producer_name", "doc_string", "model_version"):
        assert getattr(batched, field) == getattr(model, field)
    assert model.metadata_props[0] in batched.metadata_props
    assert batched.graph.input[0].doc_string == "the signal"


@pytest.mark.parametrize("opset", EVERY)
def test_a_plain_network_comes_out_as_an_export_would(opset):
    model = Case(
        "c = Conv(x, k); r = Relu(c); f = Reshape(r, s); y = Gemm(f, w, b)",
        x=F(1, 1, 3, 3),
        k=W(2, 1, 2, 2),
        s=[1, 8],
        w=W(8, 3),
        b=W(3),
    ).model(opset)
    batched, _ = convert(model)
    onnx.checker.check_model(batched, full_check=True)
    assert operators(batched) == operators(model)
    assert batched.opset_import == model.opset_import


def test_bfloat16_converts_without_a_kernel_to_run_it():
    model = onnx.parser.parse_model(f"""{HEADER}
        g (bfloat16[1, 3] x, bfloat16[3, 2] w) => (bfloat16[2] y) <int64[1] s = {{2}}>
        {{ m = MatMul(x, w) a = Add(m, m) y = Reshape(a, s) }}""")
    batched, conversion = convert(model)
    onnx.checker.check_model(batched, full_check=True)
    assert not conversion.looped
    assert sizes(batched.graph.output[0]) == ["batch", 2]
    assert batched.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16


def test_local_functions_are_batched_through():
    header = '<domain: "custom", opset_import: ["": 18, "custom": 1]>'
    Case(
        "a = custom.Outer(x); y = custom.Inner<along=1>(a)",
        functions=f"""{header} Inner <along> (p) => (q) {{ q = Softmax<axis: int = @along>(p) }}
            {header} Outer (p) => (q) {{ s = custom.Inner<along=0>(p) q = Mul(s, p) }}""",
        x=F(2, 3, 1),
    ).check()


def test_weights_listed_as_inputs_stay_weights():
    case = Case("y = MatMul(x, w)", x=F(1, 3), w=W(3, 2))
    model = case.model()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [3, 2]))
    batched = Batched(model)
    assert [value.name for value in batched.model.graph.input] == ["x"]
    batched.compare(session(model), case.rows(3, {}))


def test_stale_shapes_and_unsorted_nodes_do_no_harm():
    case = Case("a = Neg(x); s = Shape(a); y = Expand(a, s)", x=F(1, 3))
    model = case.model()
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [3, 3]))
    model.graph.node.reverse()
    Batched(model).compare(session(case.model()), case.rows(3, {}))


def test_an_input_that_is_an_output_too():
    model = onnx.parser.parse_model(f"{HEADER} g (float[1, 2] x) => (float[1, 2] x) {{}}")
    Batched(model).compare(session(model), [{"x": W(1, 2)}, {"x": -W(1, 2)}])


def test_a_batch_that_is_open_already_is_still_taken_row_by_row():
    model = onnx.parser.parse_model(
        f"{HEADER} g (float[batch, 3] x) => (float[batch, 3] y)"
        "{ m = ReduceMean(x) y = Sub(x, m) }"
    )
    batched = Batched(model, expect={"x": 0, "y": 0})
    batched.compare(session(model), [{"x": x} for x in W(4, 1, 3)])


def test_an_opset_before_7_is_raised():
    model = onnx.parser.parse_model(
        '<ir_version: 3, opset_import: ["": 6]>'
        "g (float[1, 3] x) => (float[1, 3] y) { y = Mul(x, x) }"
    )
    batched = Batched(model)
    assert batched.conversion.notes == ["The opset was raised from 6 to 7."]
    found = batched.run_whole([{"x": x} for x in W(4, 1, 3)])["y"]
    np.testing.assert_array_equal(found, W(4, 1, 3)[:, 0] ** 2)


@pytest.mark.parametrize("opset", [7, 8])
def test_an_opset_that_cannot_pick_rows_of_strings_is_raised(opset):
    case = Case("t = Transpose(x); s = Squeeze(t); y = Identity(s)", x=Str(1, "seq", 2))
    model = case.model(opset)
    batched = Batched(model, uninferred=["y"])
    assert batched.conversion.notes == [f"The opset was raised from {opset} to 9."]
    batched.compare(session(model), case.rows(3, {}))


def test_opset_7_is_raised_to_repeat_a_shared_value_of_unknown_rank():
    case, axes = Case("y = Neg(x); y1 = Neg(a)", x=F(1, 2), a=F(3)), {"a": "shared", "y1": "new"}
    model = case.model(7)
    model.graph.input[1].type.tensor_type.ClearField("shape")
    Batched(model, axes).compare(session(model), case.rows(3, axes))


def test_sizes_of_one_name_may_differ():
    model = onnx.parser.parse_model(f"""{HEADER}
        g (float[1, time] frames, float[1, time] audio) => (float[1, ?] y)
        <int64[1] rest = {{-1}}, int64[1] last = {{2}}> {{
            both = Shape(frames)  target = Concat<axis=0>(both, rest)  hops = Reshape(audio, target)
            hop = Shape<start=2>(hops)  count = Cast<to=1>(hop)
            total = ReduceSum<keepdims=0>(hops, last)  y = Div(total, count)
        }}""")
    rows = [{"frames": W(1, 3), "audio": audio} for audio in W(4, 1, 12)]
    Batched(model).compare(session(model), rows)


@pytest.mark.parametrize(
    "name", ["LSTM", "Shape", "NonZero", "Attention", "If", "Loop", "Dropout", "Gemm"]
)
def test_a_custom_operator_is_not_taken_for_the_standard_one_of_its_name(name):
    body = f'<domain: "custom", opset_import: ["": 18]> {name} (p) => (q) {{ q = Neg(p) }}'
    case = Case(f"a = custom.{name}(x); y = Mul(a, x)", functions=body, x=F(1, 4))
    whole, model = case.model(), case.model()
    del model.functions[:]
    batched = Batched(model, functions=whole.functions, uninferred=["y"])
    assert name in batched.looped
    batched.compare(session(whole), case.rows(3, {}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{HEADER} g () => (float y) {{ y = Constant<value_float=1.0>() }}", "no inputs"),
        (
            f"{HEADER} g (seq(float[1]) x) => (int64 y) {{ y = SequenceLength(x) }}",
            "input 'x' is a",
        ),
        (
            f"{HEADER} g (float[1] x) => (seq(float[1]) y) {{ y = SequenceConstruct(x) }}",
            "output 'y' is a",
        ),
        (HEADER.replace("18", "999") + "g (float[1] x) => (float[1] y) { y = Neg(x) }", "too new"),
    ],
)
def test_a_model_with_no_batched_form_is_refused(text, message):
    with pytest.raises(rebatch.ModelError, match=message):
        convert(onnx.parser.parse_model(text))
