"""Claims about custom operators. Local functions stand in for an operator library."""

from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from support import assert_batches, weights, write_model

import rebatch
from rebatch.cli import main

KERNELS = {
    "Wave": "(p) => (q) { q = Sin(p) }",
    "Product": "(p, r) => (q) { q = Mul(p, r) }",
    "Spread": "(p) => (q) { q = Softmax<axis = 1>(p) }",
    "Center": "(p) => (q) { m = ReduceMean(p) q = Sub(p, m) }",
    "Positives": """(p) => (q) { r = Relu(p) n = NonZero(r) q = Cast<to = 1>(n) }""",
}
LAYER = """m (float[1, 4] obs) => (float[1, 4] y) {{
    a = MatMul(obs, w)  {}  c = Add(b, obs)  d = MatMul(c, w)  y = Softmax<axis = 1>(d)
}}"""


@pytest.fixture(autouse=True)
def library(monkeypatch):
    real = ort.InferenceSession
    header = '<domain: "custom", opset_import: ["" : 17]>'
    functions = [onnx.parser.parse_function(f"{header} {n} {text}") for n, text in KERNELS.items()]

    def session(model, *arguments, **keywords):
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        proto = onnx.load_model_from_string(content)
        if any(entry.domain == "custom" for entry in proto.opset_import):
            proto.functions.extend(functions)
        return real(proto.SerializeToString(), *arguments, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", session)


def layer(folder, nodes):
    return write_model(folder / "m.onnx", LAYER.format(nodes), w=weights(4, 4), v=weights(1, 4))


def test_only_the_custom_operator_loops_and_the_note_names_the_option(tmp_path):
    source, batched = layer(tmp_path, "b = custom.Center(a)"), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, verify=True)
    assert [node.operator for node in converted.looped] == ["Center"]
    assert "--operator custom::Center=elementwise" in converted.notes[0]
    assert_batches(source, batched, (4,))


def test_a_stored_shape_gives_the_rank_of_an_operator_that_cannot_be_run(tmp_path):
    source = layer(tmp_path, "b = custom.Missing(a)")
    model = onnx.load(source)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, [1, 4]))
    onnx.save(model, source)
    assert [node.operator for node in rebatch.inspect(source).looped] == ["Missing"]


def test_a_result_whose_shape_follows_the_data_stays_in_the_loop(tmp_path):
    nodes = "p = custom.Positives(a)  s = Mul(p, p)  b = ReduceSum<keepdims = 0>(s)"
    source, batched = layer(tmp_path, nodes), tmp_path / "b.onnx"
    assert "ReduceSum" in [
        node.operator for node in rebatch.convert(source, batched, verify=False).looped
    ]
    assert_batches(source, batched, (4,))


@pytest.mark.parametrize(
    ("nodes", "operators"),
    [
        ("b = custom.Wave(a)", {"Wave": "elementwise"}),
        ("b = custom.Product(a, v)", {"custom::Product": "elementwise"}),
        ("b = custom.Spread(a)", {"custom.Spread": 0}),
    ],
)
def test_a_true_claim_needs_no_loop(tmp_path, nodes, operators):
    source, batched = layer(tmp_path, nodes), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, operators=operators, verify=True)
    assert not converted.looped and not converted.notes
    assert_batches(source, batched, (4,))


@pytest.mark.parametrize("claim", ["elementwise", "0", "1"])
def test_a_false_claim_fails_and_is_named(tmp_path, capsys, claim):
    source, batched = (
        layer(tmp_path, "e = custom.Wave(a)  b = custom.Center(e)"),
        tmp_path / "b.onnx",
    )
    options = ["--operator", "Wave=elementwise", "--operator", f"Center={claim}", "--json"]
    options += ["--save-failure", str(tmp_path / "evidence")]
    assert main(["convert", str(source), str(batched), *options]) == 1
    said = capsys.readouterr().out
    assert "`operators` that Center" in said and "that Wave" not in said
    assert not batched.exists()


def test_claims_without_effect_are_reported(tmp_path):
    source = layer(tmp_path, "b = custom.Wave(a)")
    missing, needless, _ = rebatch.inspect(source, operators={"Wav": 0, "Add": 0}).notes
    assert "'Wav', which this model does not use. Did you mean 'Wave'?" in missing
    assert "'Add', which has a rule" in needless
    with pytest.raises(rebatch.UsageError, match="expected 'elementwise'"):
        rebatch.inspect(source, operators={"Wave": "rows"})
