"""Models that take a batch as they are, and inputs that are better shared."""

import numpy as np
import onnx
import pytest
from support import assert_batches, run_model, weights, write_model

import rebatch

pytestmark = pytest.mark.usefixtures("low_effort")

RATES = """m (float[batch, 4] obs, int64 rate) => (float[batch, 1] y) {
    fast = Equal(rate, high)
    r = If<then_branch = t () => (float[?, ?] a) { a = Concat<axis = 1>(obs, obs) },
           else_branch = e () => (float[?, ?] b) { b = Neg(obs) }>(fast)
    y = ReduceL1<axes = [1]>(r)
}"""


def says_so(conversion):
    return any("batches already" in note for note in conversion.notes)


@pytest.mark.parametrize(
    ("rows", "nodes", "expected"),
    [
        ("batch", "y = Tanh(obs)", True),
        ("N", "y = Softmax<axis = 1>(obs)", True),
        ("1", "y = Tanh(obs)", False),
        ("batch", "m = ReduceMean(obs)  y = Sub(obs, m)", False),
        ("batch", "y = Reshape(obs, row)", False),
        ("batch", "q, s, z = DynamicQuantizeLinear(obs)  y = DequantizeLinear(q, s, z)", False),
        (
            "batch",
            """m = ReduceMax<keepdims = 0>(obs)  c = Greater(m, huge)
            y = If<then_branch = t () => (float[?, 4] a) { a = Neg(obs) },
                   else_branch = e () => (float[?, 4] b) { b = Abs(obs) }>(c)""",
            False,
        ),
    ],
)
def test_it_is_said_only_where_rows_stay_apart(tmp_path, rows, nodes, expected):
    text = f"m (float[{rows}, 4] obs) => (float[{rows}, 4] y) {{ {nodes} }}"
    source = write_model(tmp_path / "m.onnx", text, row=np.array([1, 4]), huge=np.array(1e9, "f"))
    assert says_so(rebatch.inspect(source)) == expected


def test_rows_that_agree_run_together_and_sharing_is_suggested(tmp_path):
    source, batched = write_model(tmp_path / "m.onnx", RATES, high=np.array(1)), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, verify=True)
    assert (converted.looped, converted.grouped) == ([], ["r"])
    assert converted.axes == {"obs": 0, "rate": "new", "y": 0}
    assert "pass `--axis rate=shared`" in converted.notes[0]
    assert "batches already, given one 'rate' for all rows" in converted.notes[1]
    obs = weights(4, 4)
    for rate in np.array([[1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 1]]):
        want = np.abs(obs).sum(1) * (1 + rate)
        assert run_model(batched, obs=obs, rate=rate)[0].ravel() == pytest.approx(want)


def test_only_the_input_that_removes_the_loop_is_suggested(tmp_path):
    text = """m (float[1, 4] obs, float gain, int64[1] k) => (float[1, 1] y) {
        a = Mul(obs, gain)  v, i = TopK(a, k)  y = ReduceMin<axes = [1]>(v)
    }"""
    source = write_model(tmp_path / "m.onnx", text)
    (note,) = rebatch.inspect(source).notes
    assert "pass `--axis k=shared`. No node then needs a loop." in note
    assert not rebatch.inspect(source, {"k": "shared"}).looped


@pytest.mark.parametrize(("axis", "kept"), [(1, True), (0, False)])
def test_the_original_graph_replaces_a_loop_only_if_it_batches(tmp_path, axis, kept):
    text = f"""m (float[batch, 4] obs) => (float[batch, 4] y) {{
        s = SequenceConstruct(obs)  j = ConcatFromSequence<axis = 1>(s)
        e = Softmax<axis = {axis}>(j)  y = Add(e, obs)
    }}"""
    source, batched = write_model(tmp_path / "m.onnx", text), tmp_path / "b.onnx"
    converted = rebatch.convert(source, batched, verify=True)
    has_loop = any(node.op_type == "Loop" for node in onnx.load(batched).graph.node)
    assert says_so(converted) == kept != has_loop == bool(converted.looped)
    assert_batches(source, batched, (4,))
    assert rebatch.load(batched).step({"obs": weights(3, 4)})["y"].shape == (3, 4)


def test_tuning_keeps_the_original_graph_instead_of_a_loop(tmp_path):
    text = """m (float[batch, 4] obs) => (float[batch, 4] y) {
        s = SequenceConstruct(obs)  j = ConcatFromSequence<axis = 1>(s)  y = Add(j, obs)
    }"""
    source, batched = write_model(tmp_path / "m.onnx", text), tmp_path / "b.onnx"
    tuned = rebatch.tune(source, batched, batch=4, threads=1, seconds=0.1)
    assert says_so(tuned.conversion) and not tuned.conversion.looped
    assert all(node.op_type != "Loop" for node in onnx.load(batched).graph.node)
    assert_batches(source, batched, (4,))
