import numpy as np
import pytest
from engine.oracle import Batched, Case, F, Int, Rows, Str, assert_same, convert, session, table

import rebatch

CORNERS = [[0.0, 0, 1, 1], [0, 0.1, 1, 1.1], [0, 5, 1, 6], [5, 5, 6, 6]]
BRANCHES = """y = If(c) <then_branch = g () => (a) { a = Neg(x) },
    else_branch = g () => (b) { b = Concat<axis=1>(x, x) }>"""
STEPS = """h, y = Loop(n, "", x) <body = g (int64 k, bool go, a) => (bool on, b, o)
    { on = Identity(go); b = Neg(a); o = Abs(a) }>"""

RAGGED = table(
    Case("y = NonZero(x)", (9, 13), loops="NonZero", x=Int(1, 4, high=2), expect={"y": "new"}),
    Case(
        "n = NonZero(x); y = Transpose(n); y1 = Neg(x)",
        loops="NonZero",
        x=Rows([0, 0], [1, 1], [0, 1]),
    ),
    Case(
        "y = NonMaxSuppression(b, s, n, o, t)",
        (10, 13),
        loops="NonMaxSuppression",
        b=[CORNERS],
        s=F(1, 1, 4),
        n=[4],
        o=[0.5],
        t=[0.0],
        expect={"y": "new"},
    ),
    Case(
        "y = Compress(x, c)", loops="Compress", x=Str(3), c=Rows([True, False, True], [False] * 3)
    ),
    Case("y = Unique(x)", loops="Unique", x=Int(5, high=4)),
    Case(
        "y = Slice(x, s, e)",
        loops="Slice",
        x=F(4, 4),
        s=[0, 0],
        e=Int(2, low=1, high=5),
        expect={"y": "new"},
    ),
    Case(
        "y = ConstantOfShape<value=float[1] {3}>(s)",
        loops="ConstantOfShape",
        s=Int(2, high=4),
        expect={"y": "new"},
    ),
    Case(BRANCHES, loops="If", c=Rows(True, False), x=F(1, 2)),
    Case(STEPS, loops="Loop", n=Rows(2, 1, 3), x=F(1, 2)),
)


@RAGGED
def test_a_ragged_output_is_refused_by_name(case, opset):
    (cause,) = case.loops
    with pytest.raises(rebatch.ModelError, match=f"output 'y' is ragged: the {cause} node '[ynh]'"):
        convert(case.model(opset))


@RAGGED
def test_padding_keeps_each_row_and_reports_its_lengths(case, opset):
    model = case.model(opset)
    batched, original = Batched(model, expect=case.expect, pad_ragged=True), session(model)
    for count in (1, 2, 7):
        rows = case.rows(count, {})
        results = batched.run(rows)
        expected = [original.run(["y"], row)[0] for row in rows]
        largest = np.max([array.shape for array in expected], axis=0)
        declared = batched.model.graph.output[0].type.tensor_type.shape.dim
        ragged = [not d.HasField("dim_value") for d in declared if d.dim_param != "batch"]
        for found, lengths, array in zip(results["y"], results["y_lengths"], expected, strict=True):
            padded = np.full(largest, "" if array.dtype == object else 0, array.dtype)
            padded[tuple(map(slice, array.shape))] = array
            assert_same(found, padded)
            sizes = np.delete(array.shape, [] if batched.axes["y"] == "new" else batched.axes["y"])
            assert np.ravel(lengths).tolist() == sizes[ragged].tolist()


def test_padding_says_when_it_raises_the_opset():
    model, conversion = convert(Case("y = NonZero(x)", x=F(1, 4)).model(9), pad_ragged=True)
    assert model.opset_import[0].version == 13
    assert conversion.notes == ["The opset was raised from 9 to 13."]


def test_a_shape_that_only_shared_inputs_decide_is_not_ragged():
    Case("n = NonZero(m); y = Gather(x, n)", shared="m", m=Rows([1, 0, 1]), x=F(3, 1)).check()


def test_rows_that_break_a_declared_shape_fail_the_run():
    case = Case("y = NonZero(x)", declared={"y": [1, 1]}, x=Rows([1, 0], [0, 1], [1, 1]))
    batched = Batched(case.model())
    batched.compare(session(case.model()), case.rows(2, {}))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        batched.run_whole(case.rows(3, {}))


@pytest.mark.parametrize("opset", [9, 11])
def test_raising_the_opset_for_padding_keeps_what_operators_mean(opset):
    """Softmax flattens before opset 13, and Squeeze's axes become an input there."""
    case = Case("y = NonZero(x); s = Softmax(x); y1 = Squeeze<axes=[0]>(s)", x=F(1, 2, 3))
    model, rows = case.model(opset), case.rows(3, {})
    found, original = Batched(model, pad_ragged=True).run(rows)["y1"], session(model)
    for row, result in zip(rows, found, strict=True):
        assert_same(result, original.run(["y1"], row)[0])


def test_an_output_whose_rank_onnx_cannot_infer_is_padded_on_every_axis():
    text = "n = NonZero(x); y = GreaterOrEqual(n, one)"
    case = Case(text, declared={"y": [1, None]}, x=Rows([1, 0], [1, 1]), one=1)
    found = Batched(case.model(13), pad_ragged=True).run_whole(case.rows(2, {}))
    assert found["y"].tolist() == [[[False, False]], [[False, True]]]
    assert found["y_lengths"].tolist() == [[1, 1], [1, 2]]
