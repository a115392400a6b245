"""Ragged outputs whose declared shape is stale, or whose rank depends on the data."""

import numpy as np
import onnx
import pytest
from engine.oracle import Case, Rows, W, assert_same, session

import rebatch

pytestmark = pytest.mark.usefixtures("low_effort")

KEPT = "p = Greater(x, zero); n = NonZero(p); k = Transpose(n);"
VALUES = {"x": Rows([1.0, 1, -1], [-1, 1, -1], [-1, -1, -1], [1, 1, 1]), "zero": 0.0}
PICKED = KEPT + "i = Squeeze(k, one); y = Gather(boxes, i)"
SQUEEZED = [
    KEPT + "y = Squeeze(k)",
    KEPT + "i = Squeeze(k); y = Gather(boxes, i)",
    KEPT + "i = Squeeze(k); b = Gather(boxes, i); y = Transpose(b)",
    KEPT + "i = Squeeze(k); b = Gather(boxes, i); y = Unsqueeze(b, first)",
    KEPT + "i = Squeeze(k); y = Mul(i, n)",  # broadcasting brings the axis back
]


class Files:
    def __init__(self, folder, text, declared=None):
        constants = {"boxes": W(3, 4), "one": [1], "first": [0]}
        case = Case(text, declared=declared and {"y": declared}, **VALUES, **constants)
        self.model, self.rows = case.model(), case.rows(4, {})
        self.paths = folder / "model.onnx", folder / "batched.onnx"
        onnx.save(self.model, self.paths[0])

    def run(self, *numbers):
        rows = np.stack([self.rows[k]["x"] for k in numbers])
        return rebatch.load(self.paths[1]).step({"x": rows})

    def check_padded(self):
        rebatch.convert(*self.paths, pad_ragged=True, verify=True)
        original, runner = session(self.model), rebatch.load(self.paths[1])
        for rows in (self.rows, self.rows[1:2]):
            for row, found in zip(rows, runner.map(rows), strict=True):
                assert_same(found["y"], original.run(None, row)[0])


@pytest.mark.parametrize("declared", [[3, 4], [1, 4]])
def test_a_stale_shape_is_named_with_the_option(declared, tmp_path):
    files = Files(tmp_path, PICKED, declared)
    (note,) = rebatch.convert(*files.paths, verify=False).notes
    assert "NonZero node 'n'" in note and "--pad-ragged" in note
    assert "output 'y' is ragged" in rebatch.verify(*files.paths).mismatch.cause
    for numbers in [(0, 1)] + [(0, 0)] * (declared[0] == 1):
        with pytest.raises(rebatch.ModelError, match=r"'y' is ragged.*NonZero.*--pad-ragged"):
            files.run(*numbers)


@pytest.mark.parametrize("declared", [[3, 4], [1, 4], [4], [1, 3, 4]])
def test_a_stale_shape_is_padded(declared, tmp_path):
    Files(tmp_path, PICKED, declared).check_padded()


@pytest.mark.parametrize("text", SQUEEZED)
def test_a_squeeze_without_axes_is_refused_by_name(text, tmp_path):
    with pytest.raises(rebatch.ModelError, match=r"Squeeze node '[iy]' has no axes.*--pad-ragged"):
        rebatch.convert(*Files(tmp_path, text).paths, verify=False)


@pytest.mark.parametrize("text", SQUEEZED)
def test_a_row_that_is_squeezed_is_padded_and_mapped(text, tmp_path):
    Files(tmp_path, text).check_padded()


@pytest.mark.parametrize("declared", [[4], [2, 4], [1, 4]])
def test_a_row_that_is_squeezed_is_padded_whatever_the_trace_declares(declared, tmp_path):
    files = Files(tmp_path, SQUEEZED[1], declared)
    files.check_padded()
    assert files.run(0, 1)["y_lengths"].tolist() == [[2, 4], [1, 4]]


@pytest.mark.parametrize("pad_ragged", [False, True])
def test_a_rank_that_padding_cannot_even_out_names_the_squeeze(pad_ragged, tmp_path):
    text = KEPT + "i = Squeeze(k); b = Gather(boxes, i); y = ReduceSum<keepdims=0>(b, first)"
    files = Files(tmp_path, text, [4])
    rebatch.convert(*files.paths, pad_ragged=pad_ragged, verify=False)
    assert files.run(0, 3)["y"].shape == (2, 4)
    with pytest.raises(rebatch.ModelError, match=r"rows\. The output 'y'.*Squeeze node 'i'"):
        files.run(0, 1)
    assert "Squeeze node 'i'" in rebatch.verify(*files.paths).mismatch.cause
