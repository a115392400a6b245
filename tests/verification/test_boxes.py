"""A model that crops at boxes of its own gets the extreme rows whose boxes are safe."""

import numpy as np
import onnx
import pytest
from engine.oracle import Case, F, W

import rebatch
from rebatch.sampling.hazards import box_limits
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification.probes.boxes import BoxScreen


@pytest.mark.parametrize("samples", [0, 2])
def test_only_rows_with_unsafe_boxes_are_left_out(samples, tmp_path):
    boxes = "f = Flatten(x); m = MatMul(f, w); b = Add(m, c)"
    text = f"{boxes}; y = RoiAlign<sampling_ratio={samples}>(x, b, i)"
    paths = tmp_path / "model.onnx", tmp_path / "batched.onnx"
    onnx.save(
        Case(text, x=F(1, 1, 4, 4), w=W(16, 4) / 20, c=[0.0, 0, 3, 3], i=[0]).model(), paths[0]
    )
    assert rebatch.convert(*paths, verify=True).verification.extreme_rows > 0
    pair = ModelPair.open(*paths, VerifySettings(), False)
    screen = BoxScreen(pair, box_limits(pair.model.graph))
    rows = [{"x": np.full((1, 1, 4, 4), value, np.float32)} for value in (1, 1e6, np.nan, np.inf)]
    assert [screen.is_safe(row) for row in rows] == [True, bool(samples), False, False]
