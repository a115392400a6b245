import numpy as np
import pytest
from support import write_model

import rebatch
from rebatch.files.save import save
from rebatch.settings import ConvertSettings
from rebatch.tuning.variants import PLAIN, VariantPlan, Variants

GATES = VariantPlan(gates=True)


def cell(folder, operator, options="", operands='b, "", h', steps=1, rows=1, sides=1, opset=17):
    """A cell with 3 inputs and 5 hidden values, which returns all its results."""
    is_lstm, state = operator == "LSTM", f"float[{sides}, {rows}, 5]"
    text = f"""m (float[{steps}, {rows}, 3] x, {state} h {f", {state} c" * is_lstm})
        => (float[{steps}, {sides}, {rows}, 5] y, {state} last {f", {state} kept" * is_lstm}) {{
        y, last {", kept" * is_lstm}
            = {operator}<hidden_size = 5{options and ", "}{options}>(x, w, r, {operands})
    }}"""
    size, rng = 20 if is_lstm else 15, np.random.default_rng(0)
    shapes = {"w": (size, 3), "r": (size, 5), "b": (2 * size,), "p": (15,)}
    arrays = {k: rng.standard_normal((sides, *v), np.float32) / 2 for k, v in shapes.items()}
    arrays |= {"one": np.ones(rows, np.int32), "none": np.zeros(rows, np.int32)}
    return write_model(folder / "m.onnx", text, opset, **arrays)


@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        ("GRU", {}),
        ("GRU", {"options": "linear_before_reset = 1", "opset": 9}),
        ("GRU", {"options": 'direction = "reverse"', "operands": '"", one, h', "rows": 2}),
        ("LSTM", {"operands": 'b, "", h, c'}),
        (
            "LSTM",
            {"options": 'activations = ["Sigmoid", "Tanh", "Tanh"]', "operands": '"", "", h, c'},
        ),
    ],
)
def test_one_step_becomes_products(tmp_path, operator, settings):
    source = cell(tmp_path, operator, **settings)
    variants = Variants(source, ConvertSettings())
    (model, conversion), (_, plain) = variants.build(GATES), variants.build(PLAIN)
    save(model, tmp_path / "gates.onnx")
    assert rebatch.verify(source, tmp_path / "gates.onnx").mismatch is None
    assert "Sigmoid" in {node.op_type for node in model.graph.all_nodes()}
    assert not conversion.looped
    assert (conversion.inputs, conversion.outputs) == (plain.inputs, plain.outputs)


@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        ("GRU", {"steps": 2}),
        ("GRU", {"steps": "T"}),
        ("GRU", {"options": "clip = 0.5"}),
        ("GRU", {"options": "layout = 1"}),
        ("GRU", {"options": 'activations = ["Sigmoid", "Relu"]'}),
        ("GRU", {"options": 'direction = "bidirectional"', "sides": 2}),
        ("GRU", {"operands": "b, none, h"}),
        ("GRU", {"operands": "b"}),
        ("LSTM", {"operands": 'b, "", h'}),
        ("LSTM", {"operands": 'b, "", h, c, p'}),
        ("LSTM", {"operands": 'b, "", h, c', "options": "input_forget = 1"}),
    ],
)
def test_other_cells_are_left_alone(tmp_path, operator, settings):
    assert Variants(cell(tmp_path, operator, **settings), ConvertSettings()).build(GATES) is None
