"""Time each layer by itself in each of its forms.

In the whole model, one layer's gain would be lost in the noise of the others' times.
"""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.benchmark.comparing import Side, compare
from rebatch.benchmark.stepping import Stepper
from rebatch.engine.transform import Transform
from rebatch.errors import ModelError
from rebatch.files import save
from rebatch.graph import queries
from rebatch.graph.shapes import dims_of
from rebatch.runtime.arrays import Array
from rebatch.settings import ConvertSettings, RuntimeSettings
from rebatch.signature.rows import join
from rebatch.transforms.precision import Form, Layer, apply_forms
from rebatch.transforms.precision.products import stored

# A heavier layer is timed on fewer rows than the batch has, and its time is scaled up.
_MOST_MULTIPLY_ADDS, _MOST_VALUES = 1 << 32, 1 << 23
_SECONDS = 0.06


@dataclass(frozen=True)
class Times:
    """The seconds that one layer takes for a batch."""

    float32: float
    forms: Mapping[Form, float]

    def scaled(self, factor: float) -> Times:
        return Times(self.float32 * factor, {f: s * factor for f, s in self.forms.items()})


@dataclass(frozen=True)
class LayerTimer:
    model: ir.Model  # the annotated one-row model
    calibration: Mapping[str, Array]
    settings: RuntimeSettings
    batch: int
    scratch: Path

    def time_all(self, layers: Sequence[Layer], seconds: float) -> dict[str, Times]:
        """Time the layers, the heaviest first. Layers of the same shape are timed once.

        After `seconds`, a layer's times are estimated from the last timed layer with its forms.
        """
        deadline = time.perf_counter() + seconds
        nodes = {node.outputs[0].name: node for node in queries.nested(self.model.graph)}
        by_shape: dict[str, Times] = {}
        per_multiply_add: dict[tuple[Form, ...], Times] = {}
        found = {}
        for layer in sorted(layers, key=lambda layer: -layer.multiply_adds):
            node = nodes[layer.name]
            shape = repr((layer.forms, node.attributes, [dims_of(v) for v in node.inputs if v]))
            is_late = time.perf_counter() > deadline and layer.forms in per_multiply_add
            if shape not in by_shape and not is_late:
                try:
                    by_shape[shape] = self._time(layer, node)
                except ModelError:  # its input's shape is unknown, and the guess does not run
                    continue
                per_multiply_add[layer.forms] = by_shape[shape].scaled(1 / layer.multiply_adds)
            estimate = per_multiply_add[layer.forms].scaled(layer.multiply_adds)
            found[layer.name] = by_shape.get(shape, estimate)
        return found

    def _time(self, layer: Layer, node: ir.Node) -> Times:
        row = self._input_row(layer, node)
        affordable = min(_MOST_MULTIPLY_ADDS // layer.multiply_adds, _MOST_VALUES // row.size)
        rows = max(1, min(self.batch, affordable))
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:

            def side(form: Form | None) -> Side:
                transform = Transform(self._alone(layer, node, row), ConvertSettings())
                if form and apply_forms(transform.model, [("y", form)]):
                    transform.analyse_again()
                model, conversion = transform.run()
                save.write(model, path := Path(folder, f"{form}.onnx"))
                stepper = Stepper(path, self.settings, conversion.axes, alone=False)
                return Side([stepper.step(join([{"x": row}] * rows, conversion.axes), rows)], rows)

            loaded = {form: side(form) for form in (None, *layer.forms)}
            found = compare({form: partial(Side, *each) for form, each in loaded.items()}, _SECONDS)
        seconds = self.batch / found.timing(None).rows_per_s
        return Times(seconds, {form: seconds / found.ratio(form, None) for form in layer.forms})

    def _input_row(self, layer: Layer, node: ir.Node) -> Array:
        if layer.name in self.calibration:
            return self.calibration[layer.name][0]
        dims = dims_of(next(v for v in node.inputs if v and v.name == layer.input))
        if not dims:
            raise ModelError(f"The shape of {layer.input!r} is unknown.")
        shape = [size or 1 for size in dims]
        return np.linspace(-1, 1, math.prod(shape), dtype=np.float32).reshape(shape)

    def _alone(self, layer: Layer, node: ir.Node, row: Array) -> ir.Model:
        """A model of this layer only, from `x` to `y`. A bias that is computed is left out."""
        x = ir.val("x", ir.DataType.FLOAT, ir.Shape(row.shape))
        weights = {
            value: ir.val(f"weights{k}", const_value=ir.tensor(array))
            for k, value in enumerate(node.inputs)
            if (array := stored(value)) is not None
        }
        inputs = [weights.get(value, x) for value in node.inputs[:2]]
        inputs += [weights[value] for value in node.inputs[2:] if value in weights]
        y = ir.val("y", ir.DataType.FLOAT)
        graph = ir.Graph(
            [x],
            [y],
            nodes=[ir.Node("", layer.operator, inputs, node.attributes.values(), outputs=[y])],
            initializers=list(weights.values()),
            opset_imports={"": self.model.opset_imports[""]},
        )
        return ir.Model(graph, ir_version=self.model.ir_version)
