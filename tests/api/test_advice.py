"""An option is offered only if a conversion with it succeeds."""

import numpy as np
import onnx
import pytest
from support import run_model, weights, write_model

import rebatch


def zip_map(path):
    text = """<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
    g (float[3, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)
    }"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def mixing(path):
    return write_model(path, "g (float[3, 2] x) => (float[3, 2] y) { y = Softmax<axis = 0>(x) }")


def resizing(path):
    text = """g (float[1, 1, 4, 4] image, float[2] size, float[1] gain) => (float[1, 1, H, W] y) {
        whole = Cast<to = 7>(size)  sizes = Concat<axis = 0>(lead, whole)
        bright = Mul(image, gain)  y = Resize(bright, "", "", sizes)
    }"""
    return write_model(path, text, lead=np.array([1, 1]))


@pytest.mark.parametrize(("make", "cause"), [(zip_map, "not a tensor"), (mixing, "slots interact")])
def test_an_axis_that_would_be_refused_is_not_offered(tmp_path, make, cause):
    source = make(tmp_path / "m.onnx")
    (note,) = rebatch.inspect(source).notes
    assert "traced at batch 3" in note and cause in note and "--axis" not in note
    with pytest.raises(rebatch.UsageError, match=cause):
        rebatch.inspect(source, {"x": 0})


@pytest.mark.parametrize("command", [rebatch.convert, rebatch.tune])
def test_a_size_that_makes_an_output_ragged_is_better_shared(tmp_path, command):
    offer = r"pass `--axis size=shared`\. No node then needs a loop\. Otherwise pad it"
    with pytest.raises(rebatch.ModelError, match=offer):
        command(resizing(tmp_path / "m.onnx"), tmp_path / "b.onnx")


def test_the_shared_size_passes(tmp_path):
    source, batched = resizing(tmp_path / "m.onnx"), tmp_path / "b.onnx"
    assert not rebatch.convert(source, batched, {"size": "shared"}, effort=0.25).looped
    feed = {"image": weights(3, 1, 4, 4), "size": np.float32([2, 6]), "gain": weights(3)}
    assert run_model(batched, **feed)[0].shape == (3, 1, 2, 6)


def test_padding_is_not_offered_if_it_would_be_refused(tmp_path):
    text = """g (float[1, 4] x) => (int64[2, K] y, float[1, 4] y_lengths) {
        y = NonZero(x)  y_lengths = Neg(x)
    }"""
    with pytest.raises(rebatch.ModelError, match="cannot be padded") as refusal:
        rebatch.inspect(write_model(tmp_path / "m.onnx", text))
    assert "--" not in str(refusal.value).partition("is ragged")[2]
