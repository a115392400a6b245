import numpy as np
import onnx_ir as ir
import pytest
from support import weights, write_model

import rebatch
from rebatch.api.converter import Converter
from rebatch.engine.suspects import Suspects
from rebatch.files.save import save
from rebatch.graph.editor import Editor
from rebatch.runtime.session import Saving, Session
from rebatch.settings import ConvertSettings
from rebatch.tuning.variants import PLAIN, VariantPlan, Variants

FUSED = VariantPlan(fused=True)
LINEAR = {"w": weights(4, 5), "b": weights(5)}


def fused(folder, text, plan=FUSED, opset=17, **arrays):
    """The operators that the runtime executes for the verified variant, or None if it has none."""
    source = write_model(folder / "m.onnx", text, opset, **arrays)
    if (built := Variants(source, ConvertSettings()).build(plan)) is None:
        return None
    save(built[0], folder / "fused.onnx")
    assert rebatch.verify(source, folder / "fused.onnx").passed
    assert not built[1].looped
    Session(folder / "fused.onnx", saving=Saving(folder / "run.onnx"))
    return {node.op_type for node in ir.load(folder / "run.onnx").graph}


@pytest.mark.parametrize(
    ("rows", "operands"), [("1, 3", "p, b"), ("3, 1", "b, p"), ("1, T", "p, b")]
)
def test_a_product_and_its_bias_become_one_operator(tmp_path, rows, operands):
    text = f"""m (float[{rows}, 4] x) => (float[{rows}, 5] y) {{
        p = MatMul(x, w)  y = Add({operands})
    }}"""
    operators = fused(tmp_path, text, **LINEAR)
    assert "Gemm" in operators
    assert "MatMul" not in operators


@pytest.mark.parametrize(
    ("ending", "bias"),
    [("s = Add(p, b)  y = Mul(s, p)", (5,)), ("y = Add(p, b)", (3, 5))],
    ids=["the product has another use", "the bias differs between positions"],
)
def test_other_sums_are_left_alone(tmp_path, ending, bias):
    text = f"m (float[1, 3, 4] x) => (float[1, 3, 5] y) {{ p = MatMul(x, w)  {ending} }}"
    assert fused(tmp_path, text, w=weights(4, 5), b=weights(*bias)) is None


@pytest.mark.parametrize(
    ("equation", "operands", "weight", "result", "applies"),
    [
        ("btd,edh->bhte", "x, w", (2, 4, 5), "1, 5, 3, 2", True),
        ("dht,btd->bh", "w, x", (4, 5, 3), "1, 5", True),
        ("btd,td->bt", "x, w", (3, 4), "1, 3", True),
        ("btd,btd->", "x, x", (1,), "", True),
        ("btd,bsd->bst", "x, x", (1,), "1, 3, 3", True),
        ("btd,dd->bt", "x, w", (4, 4), "1, 3", False),
        ("btd,dh->bh", "x, w", (4, 5), "1, 5", False),
        ("btd,dh->bth", "x, w", (1, 5), "1, 3, 5", False),
    ],
)
def test_an_einsum_that_is_a_product(tmp_path, equation, operands, weight, result, applies):
    text = f"""m (float[1, 3, 4] x) => (float{result and f"[{result}]"} y) {{
        y = Einsum<equation = "{equation}">({operands})
    }}"""
    plan = PLAIN if applies and "w" in operands else FUSED
    operators = fused(tmp_path, text, plan, w=weights(*weight))
    assert "Einsum" not in operators if applies else operators is None


@pytest.mark.parametrize(("width", "applies"), [(4, True), (2, False)])
def test_whole_slices_are_gathered_at_once(tmp_path, width, applies):
    text = f"""m (float[1, 3, 4] x, float[1, 3, 1] score) => (float[1, 2, {width}] y) {{
        top, chosen = TopK<axis = 1>(score, two)  repeated = Expand(chosen, shape)
        y = GatherElements<axis = -2>(x, repeated)
    }}"""
    operators = fused(tmp_path, text, two=np.array([2]), shape=np.array([1, 2, width]))
    assert "Expand" not in operators if applies else operators is None


def test_a_gelu_from_pytorch_gets_the_runtimes_kernel(tmp_path):
    text = """m (float[1, 3, 4] x) => (float[1, 3, 4] y) {
        n = Neg(x)  s = Div(n, root)  e = Erf(s)  a = Add(e, one)  h = Mul(half, a)  y = Mul(n, h)
    }"""
    numbers = {"root": np.sqrt(2), "one": 1, "half": 0.5}
    arrays = {name: np.array(number, np.float32) for name, number in numbers.items()}
    assert "Gelu" in fused(tmp_path, text, PLAIN, **arrays)


@pytest.mark.parametrize("alpha", [1.0, 2.5])
def test_an_elu_is_computed_with_exp(tmp_path, alpha):
    text = f"m (float[1, 40] x) => (float[1, 40] y) {{ y = Elu<alpha = {alpha}>(x) }}"
    operators = fused(tmp_path, text)
    assert "Exp" in operators
    assert "Elu" not in operators


def layer(folder, places, opset=17):
    text = f"""m (float[1, {places}, 4] x) => (float[1, {places}, 5] y) {{
        p = MatMul(x, w)  s = Add(p, b)  y = Elu(s)
    }}"""
    return write_model(folder / "m.onnx", text, opset, **LINEAR)


def operators_of(path):
    return {node.op_type for node in ir.load(path).graph.all_nodes()}


@pytest.mark.parametrize(
    ("places", "opset", "applies"),
    [(128, 7, True), (128, 17, True), (3, 17, False), ("T", 17, False)],
)
def test_a_plain_conversion_gets_only_what_never_loses(tmp_path, places, opset, applies):
    source, path = layer(tmp_path, places, opset), tmp_path / "batched.onnx"
    Converter(source, ConvertSettings()).write(path)
    assert rebatch.verify(source, path).passed
    assert ("Gemm" in operators_of(path)) == applies
    assert "Elu" in operators_of(path)
    assert ir.load(path).opset_imports[""] == opset


@pytest.mark.parametrize(
    ("loop_all", "suspects"), [(True, Suspects()), (False, Suspects(operators=("Elu",)))]
)
def test_a_retry_and_loop_all_keep_the_originals_nodes(tmp_path, loop_all, suspects):
    converter = Converter(layer(tmp_path, 128), ConvertSettings(loop_all=loop_all))
    converter.write(tmp_path / "batched.onnx", suspects)
    assert "Gemm" not in operators_of(tmp_path / "batched.onnx")


def test_tuning_sees_the_originals_layers(tmp_path):
    variants = Variants(layer(tmp_path, 128), ConvertSettings())
    assert "Gemm" in {node.op_type for node in variants.build(PLAIN)[0].graph}
    assert variants.build(VariantPlan(lowering=(("p", "int8"),))) is not None
    assert "MatMul" in {node.op_type for node in variants.one_row(False).model.graph}


@pytest.mark.parametrize(
    ("ending", "named"), [("y = Tanh(s)", "Add"), ("r = Reshape(s, flat)  y = Tanh(r)", "Reshape")]
)
def test_a_wrong_rewrite_is_named_and_dropped(tmp_path, monkeypatch, ending, named):
    text = f"""m (float[1, 128, 4] x) => (float[1, {"640" if "flat" in ending else "128, 5"}] y) {{
        p = MatMul(x, w)  s = Add(p, b)  {ending}
    }}"""
    source = write_model(tmp_path / "m.onnx", text, 17, flat=np.array([1, 640]), **LINEAR)
    op = Editor.op

    def faulty(self, op_type, *inputs, **attributes):
        return op(self, op_type, *inputs[: 2 if op_type == "Gemm" else None], **attributes)

    monkeypatch.setattr(Editor, "op", faulty)
    result = rebatch.convert(source, tmp_path / "batched.onnx")
    assert result.verification.passed
    assert "Gemm" not in operators_of(tmp_path / "batched.onnx")
    assert [node.operator for node in result.looped] == [named]


def test_a_rewrite_does_not_move_a_batch_axis(tmp_path):
    text = """m (float[1, 128, 4] x) => (float[1, 1, 5] y) {
        p = MatMul(x, w)  s = Add(p, b)  t = Transpose<perm = [1, 0, 2]>(s)
        y = ReduceMean<axes = [0]>(t)
    }"""
    source = write_model(tmp_path / "m.onnx", text, 17, **LINEAR)
    plain, looped = (
        Converter(source, ConvertSettings(loop_all=v)).inspect() for v in (False, True)
    )
    assert plain.outputs["y"].axis == 1
    assert (plain.inputs, plain.outputs) == (looped.inputs, looped.outputs)
