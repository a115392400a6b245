"""Lower a test case's layers, batch it, and measure the result against the original."""

import numpy as np
import onnx_ir as ir
from engine.oracle import session

from rebatch.engine.transform import Transform
from rebatch.settings import ConvertSettings
from rebatch.transforms.precision import OPSET, apply_forms, find_layers


def analysed(model):
    return Transform(ir.from_proto(model), ConvertSettings(), OPSET)


class Lowered:
    """A model with one input and all its layers in one form. Rows are stacked on a new axis."""

    def __init__(self, model, form, calibration=None):
        self.original, transform = session(model), analysed(model)
        self.layers = find_layers(transform.model)
        assert apply_forms(transform.model, [(x.name, form) for x in self.layers], calibration)
        transform.analyse_again()
        self.one_row = ir.to_proto(transform.model)
        batched, conversion = transform.run()
        assert not conversion.looped
        self.model, self._axes = ir.to_proto(batched), conversion.axes

    def run(self, rows):
        axis = self._axes["x"]
        whole = rows if axis == "new" else np.concatenate(rows, axis)
        (y,), axis = session(self.model).run(["y"], {"x": whole}), self._axes["y"]
        return y if axis == "new" else np.stack(np.split(y, len(rows), axis))

    def expected(self, rows):
        return np.stack([self.original.run(["y"], {"x": row})[0] for row in rows])

    def error(self, rows):
        """The root of the mean squared error, relative to that of the results."""
        found, expected = self.run(rows), self.expected(rows)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        return np.linalg.norm(found - expected) / np.linalg.norm(expected)

    def matrices(self):
        return [t for t in self.model.graph.initializer if len(t.dims) > 1]


def draw(case, count=9):
    return np.stack([row["x"] for row in case.rows(count, {})])
