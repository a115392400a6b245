"""Batches that have no rows, or inputs that disagree on how many there are."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from engine.oracle import EVERY, Batched, Case, F, Int, Str, W, operators, session, table

import rebatch
from rebatch.engine.transform import Transform
from rebatch.settings import ConvertSettings

UNEQUAL = "all_inputs_must_have_the_same_number_of_rows"


def built(model, tile=None, **axes):
    transform = Transform(ir.from_proto(model), ConvertSettings(axes=axes))
    return ir.to_proto(transform.run(tile)[0])


def resized(batched, feed, counts):
    """The feed with only the first `counts[name]` rows of each input."""
    axes = {name: 0 if axis == "new" else axis for name, axis in batched.axes.items()}
    return {name: np.take(feed[name], range(counts[name]), axes[name]) for name in feed}


def feed_of(batched, case, count):
    rows = case.rows(count, {})
    return {
        name: np.stack([row[name] for row in rows])
        if batched.axes[name] == "new"
        else np.concatenate([row[name] for row in rows], batched.axes[name])
        for name in rows[0]
    }


@pytest.mark.parametrize("optimise", [False, True])
@table(
    Case("y = Add(a, b)", EVERY, a=F(1, 3), b=F(1, 3)),
    Case("s = Add(a, b); y = Mul(s, c)", a=F(2, 1, 3), b=F(3), c=F()),
    Case("y = Neg(a); y1 = Identity(b)", a=F(1, "seq"), b=Str(1)),
    Case("y = Neg(a)", a=F(1, 3), unused=Int(1, high=3)),
)
def test_unequal_numbers_of_rows_fail_the_run(case, opset, optimise):
    batched = Batched(case.model(opset))
    run, feed = session(batched.model, optimise).run, feed_of(batched, case, 3)
    assert run(None, feed)
    for name in feed:
        for own, others in ((1, 3), (3, 1), (0, 1)):
            with pytest.raises(Exception, match=UNEQUAL):
                run(None, resized(batched, feed, dict.fromkeys(feed, others) | {name: own}))


@pytest.mark.parametrize("tile", [None, 1, 2])
def test_tiles_and_inputs_of_unknown_rank_are_checked_too(tile):
    model = Case("y = Neg(a); y1 = Neg(b)", a=F(3), b=F(1, 3)).model()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    run = session(built(model, tile)).run
    np.testing.assert_array_equal(run(None, {"a": W(3, 3), "b": W(3, 3)})[1], -W(3, 3))
    with pytest.raises(Exception, match=UNEQUAL):
        run(None, {"a": W(3, 3), "b": W(4, 3)})


def test_the_check_on_rows_survives_optimising(tmp_path):
    source, target = tmp_path / "batched.onnx", tmp_path / "optimised.onnx"
    onnx.save(built(Case("y = Add(a, b)", a=F(1, 3), b=F(1, 3)).model()), source)
    rebatch.optimize(source, target)
    run = session(onnx.load(target)).run
    np.testing.assert_array_equal(run(None, {"a": W(3, 3), "b": W(3, 3)}), [2 * W(3, 3)])
    with pytest.raises(Exception, match=UNEQUAL):
        run(None, {"a": W(3, 3), "b": W(1, 3)})


def test_the_check_on_rows_reads_only_shapes_and_leaves_fusions_alone(tmp_path):
    text = "m = MatMul(a, w); s = Add(m, c); r = Relu(s); y = Mul(r, b)"
    model = built(Case(text, a=F(1, 3), b=F(1, 2), w=W(3, 2), c=W(2)).model())
    readers = [node.op_type for node in model.graph.node if {"a", "b"} & set(node.input)]
    assert sorted(readers) == ["MatMul", "Mul", "Shape", "Shape"]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    assert "FusedGemm" in operators(onnx.load(tmp_path / "optimised.onnx"))


@table(
    Case("n = Size(x); f = Cast<to=1>(n); y = Div(x, f)", EVERY, x=F(1, "seq", 3)),
    Case("e = EyeLike(x); y = Add(x, e)", (9, 18), x=F(2, 2)),
    Case("f = Flatten<axis=2>(x); y = Neg(f)", EVERY, x=F(1, 3, "seq")),
    Case("y = Conv(x, k)", EVERY, x=F(2, 1, "seq"), k=W(1, 1, 1), expect={"x": "new", "y": "new"}),
)
def test_an_empty_batch_gives_empty_outputs(case, opset):
    batched = Batched(case.model(opset), case.expect)
    feed = feed_of(batched, case, 2)
    (full,) = batched.session.run(None, feed)
    (empty,) = batched.session.run(None, resized(batched, feed, {"x": 0}))
    assert empty.shape == (0, *full.shape[1:])


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize("tile", [1, 4])
def test_tiles_take_an_empty_batch(tile, opset):
    text = "y = MatMul(x, w); y1 = Transpose<perm=[1, 0, 2]>(y)"
    model = Case(text, x=F(1, 2, 3), w=W(3, 5)).model(opset)
    run = session(built(model, tile)).run
    for count in (0, 1, 6):
        x = W(6, 2, 3)[:count]
        y, moved = run(None, {"x": x})
        assert (y.shape, moved.shape) == ((count, 2, 5), (2, count, 5))
        np.testing.assert_allclose(y, x @ W(3, 5), atol=1e-6)
