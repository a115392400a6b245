"""Inferred shapes are judged by those that the runtime returns."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from rebatch.graph import instrument
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.shapes import fixed_shape_of
from rebatch.settings import RuntimeSettings

# The pads are [[0, t], [0, -t]] plus an offset, so their sum on each axis does not depend on t.
MOVING_PADS = """
<ir_version: 8, opset_import: ["": 18]>
model (float[3, 5] x, int64[1] t) => (float[?, ?] y)
<int64[1] zero = {0}, int64[2] square = {2, 2}, int64[1] flat = {4}, OFFSET> {
    back = Neg(t)
    listed = Concat<axis = 0>(zero, t, zero, back)
    matrix = Reshape(listed, square)
    shifted = Add(matrix, offset)
    pads = Reshape(shifted, flat)
    y = Pad(x, pads)
}"""


@pytest.mark.parametrize(
    "offset",
    ["int64[2, 1] offset = {0, 2}", "int64[1, 2] offset = {0, 2}", "int64 offset = {1}"],
)
def test_computed_pads_are_broadcast_as_the_runtime_does(offset):
    model = ir.from_proto(onnx.parser.parse_model(MOVING_PADS.replace("OFFSET", offset)))
    ShapeAnalysis(model.opset_imports).annotate_for(model.graph)
    inferred = fixed_shape_of(model.graph.outputs[0])
    feed = {"x": np.ones((3, 5), np.float32), "t": np.array([1])}
    assert inferred == instrument.start_session(model, RuntimeSettings()).run(feed)["y"].shape
