"""One batched model that holds every form of every layer, and an input that switches among them.

Building and loading a model takes far longer than running it. With this one, measuring the error of
a layer or a mix costs only the runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.engine.transform import Transform
from rebatch.files import save
from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.settings import ConvertSettings
from rebatch.transforms.precision import Choice, Form, Layer, apply_forms
from rebatch.transforms.routing import route
from rebatch.tuning.precision.mixes import Mix, choice_of
from rebatch.tuning.variants import VariantFiles
from rebatch.verification.measures.meter import ErrorMeter, Measurement

_SWITCHES = "rebatch/switches"


class Switchboard:
    def __init__(
        self,
        variants: VariantFiles,
        one_row: Transform,
        forms: Sequence[tuple[Layer, Form]],
        meter: ErrorMeter,
        folder: Path,
    ) -> None:
        self._meter, self._forms = meter, [(layer.name, form) for layer, form in forms]
        self._admitted: dict[Choice, bool] = {}
        model, recorded = one_row.copy_model(), variants.calibration
        copies = _add_switches(model, [layer for layer, _ in self._forms])
        axes = {**variants.settings.axes, _SWITCHES: "shared"}
        settings = variants.settings.part(ConvertSettings, axes=axes)
        transform = Transform(model, settings, frozen=variants.frozen)
        pairs = list(zip(copies, self._forms, strict=True))
        apply_forms(
            model,
            [(copy, form) for copy, (_, form) in pairs],
            {copy: recorded[layer] for copy, (layer, _) in pairs if layer in recorded},
        )
        transform.analyse_again()
        if route(model):  # so that only the forms that are switched on are computed
            transform.analyse_again()
        save.write(transform.run()[0], path := folder / "switchboard.onnx")
        self._session = meter.session(path)

    def measure(self, mix: Iterable[tuple[str, Form]], most_rows: int | None = None) -> Measurement:
        """Measure the model with these layers in these forms, and the others in float32."""
        chosen = set(mix)
        switches = {_SWITCHES: np.array([pair in chosen for pair in self._forms])}
        return self._meter.measure(lambda feed: self._session.run(feed | switches), most_rows)

    def fits(self, mix: Mix) -> bool:
        if (choice := choice_of(mix)) not in self._admitted:
            self._admitted[choice] = self._meter.admits(self.measure(choice))
        return self._admitted[choice]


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
