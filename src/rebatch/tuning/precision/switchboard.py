"""One batched model that holds every form of every layer, and an input that switches among them.

Building and loading a model takes far longer than running it. With this one, measuring the error of
a layer or a mix costs only the runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.engine.transform import Transform
from rebatch.files import save
from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.runtime.arrays import Array
from rebatch.settings import ConvertSettings
from rebatch.signature.frozen import Frozen
from rebatch.transforms.precision import Form, apply_forms
from rebatch.transforms.routing import route
from rebatch.verification.measures.meter import ErrorMeter, Measurement

_SWITCHES = "rebatch/switches"


class Switchboard:
    def __init__(
        self,
        model: ir.Model,
        forms: Sequence[tuple[str, Form]],
        calibration: Mapping[str, Array],
        settings: ConvertSettings,
        meter: ErrorMeter,
        path: Path,
        frozen: Frozen | None = None,
    ) -> None:
        """`model` takes one row and is changed. `forms` pairs layers with their forms."""
        self._meter, self._forms = meter, list(forms)
        copies = _add_switches(model, [layer for layer, _ in forms])
        axes = {**settings.axes, _SWITCHES: "shared"}
        transform = Transform(model, settings.part(ConvertSettings, axes=axes), frozen=frozen)
        pairs = list(zip(copies, forms, strict=True))
        apply_forms(
            model,
            [(copy, form) for copy, (_, form) in pairs],
            {copy: calibration[layer] for copy, (layer, _) in pairs if layer in calibration},
        )
        transform.analyse_again()
        if route(model):  # so that only the forms that are switched on are computed
            transform.analyse_again()
        save.write(transform.run()[0], path)
        self._session = meter.session(path)

    def measure(self, mix: Iterable[tuple[str, Form]], most_rows: int | None = None) -> Measurement:
        """Measure the model with these layers in these forms, and the others in float32."""
        chosen = set(mix)
        switches = {_SWITCHES: np.array([pair in chosen for pair in self._forms])}
        return self._meter.measure(lambda feed: self._session.run(feed | switches), most_rows)


def _add_switches(model: ir.Model, layers: Sequence[str]) -> list[str]:
    """Copy each layer, and let a switch put the copy's result in its place. Returns their names."""
    start = Editor(model.graph, f"{_SWITCHES}/")
    switches = start.add_input(ir.DataType.BOOL, [len(layers)], _SWITCHES)
    nodes = {node.outputs[0].name: node for node in queries.nested(model.graph)}
    results = {name: node.outputs[0] for name, node in nodes.items()}
    copies = []
    for k, layer in enumerate(layers):
        node, result = nodes[layer], results[layer]
        editor = start.after(result)
        switch = editor.op("Gather", switches, k)
        copy = editor.like(node, *node.inputs)
        results[layer] = editor.op("Where", switch, copy, result)
        editor.replace(result, results[layer])
        copies.append(copy.name or "")
    return copies
