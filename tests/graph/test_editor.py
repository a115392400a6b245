"""The editor's changes are judged by running the graphs that it leaves."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from rebatch.graph import instrument, queries
from rebatch.graph.editor import Editor
from rebatch.graph.prepare import prepare
from rebatch.settings import RuntimeSettings

X = np.array([1, -2], np.float32)
PLAIN = "(float[2] x) => (float[2] y) { a = Neg(x) y = Relu(a) }"
BRANCHES = """(float[2] x, bool p, bool q) => (float[2] y) {
    y = If(p) <then_branch = outer () => (float[2] b) {
        b = If(q) <then_branch = inner () => (float[2] a) { a = Neg(x) },
                   else_branch = other () => (float[2] c) { c = Abs(x) }>
    }, else_branch = last () => (float[2] d) { d = Relu(x) }>
}"""
LOOP = """(float[2] x, int64 n) => (float[2] y) {
    y = Loop(n, , x) <body = turn (int64 i, bool go, float[2] s) => (bool on, float[2] a) {
        on = Identity(go) a = Neg(s)
    }>
}"""


def opened(text, opset=18, ir_version=8):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]> model '
    model = ir.from_proto(onnx.parser.parse_model(header + text))
    prepare(model)
    values = {v.name: v for node in queries.nested(model.graph) for v in node.outputs}
    return model, Editor(model.graph, "new/"), values | {"x": model.graph.inputs[0]}


def run(model, **feed):
    results = instrument.start_session(model, RuntimeSettings()).run({"x": X, **feed})
    return {name: array.tolist() for name, array in results.items()}


@pytest.mark.parametrize("name", ["a", "y"])
def test_a_replacement_takes_over_the_uses_and_the_name(name):
    model, start, values = opened(PLAIN)
    editor = start.after(values[name])
    editor.replace(
        values[name], editor.op("Add", editor.op("Mul", values[name], 2.0), values[name])
    )
    assert run(model) == {"y": [0, 6]}


def test_an_input_keeps_its_name_when_only_its_uses_are_replaced():
    model, start, values = opened(PLAIN)
    editor = start.after(values["x"])
    factor = editor.add_input(ir.DataType.FLOAT, [], "factor")
    editor.replace_uses(values["x"], editor.op("Mul", values["x"], factor))
    assert run(model, factor=np.array(-3, np.float32)) == {"y": [3, 0]}


def test_a_second_editor_avoids_the_names_of_the_first():
    model, _, _ = opened(PLAIN)
    for _ in range(2):
        editor, last = Editor(model.graph, "new/"), model.graph[-1]
        editor.replace_node(last, editor.before(last).op("Sub", last.inputs[0], 1.0))
    assert len(model.graph.initializers) == 2
    assert run(model) == {"y": [-2, 1]}


@pytest.mark.parametrize("opset", [9, 13, 18])
def test_a_keyword_becomes_an_input_where_the_opset_wants_one(opset):
    model, editor, values = opened(PLAIN, opset)
    part = editor.op("Slice", values["a"], starts=[1], ends=[2], axes=[0])
    editor.tap(editor.op("ReduceMax", part, axes=[0], keepdims=0)).name = "z"
    assert run(model)["z"] == 2


@pytest.mark.parametrize(("p", "q", "expected"), [(1, 1, [-1, 2]), (1, 0, []), (0, 1, [])])
@pytest.mark.parametrize("versions", [(18, 8), (11, 3)])
def test_a_tap_passes_through_branches_and_is_empty_if_they_are_not_taken(versions, p, q, expected):
    model, editor, values = opened(BRANCHES, *versions)
    output = editor.tap(values["a"])
    assert run(model, p=np.array(p, bool), q=np.array(q, bool))[output.name] == expected


def test_a_value_in_a_loop_cannot_be_tapped():
    _, editor, values = opened(LOOP)
    with pytest.raises(ValueError, match="in a loop"):
        editor.tap(values["a"])
