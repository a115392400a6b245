"""Keep the original's own graph where it batches already and the converted one has a loop."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from rebatch.api.converter import Converter
from rebatch.discovery.batches_already import has_open_batch
from rebatch.errors import ModelError
from rebatch.files import atomic, save
from rebatch.files.install import install
from rebatch.files.load import load
from rebatch.graph import queries
from rebatch.graph.prepare import take_defaults
from rebatch.results import Conversion, Verification
from rebatch.settings import VerifySettings
from rebatch.signature.interface import Interface
from rebatch.verification import verifier

NOTE = (
    "The original batches already: its own graph passes verification on whole batches. It was "
    "kept, since the converted one needed a per-row loop."
)


def keep_original(
    converter: Converter, path: Path, conversion: Conversion, settings: VerifySettings
) -> tuple[Conversion, Verification] | None:
    """Replace the looped model at `path` with the original's graph, if that passes too."""
    if not conversion.looped:
        return None
    source = converter.source
    model = load(source).model
    take_defaults(model, conversion.state.values())
    interface = Interface.of(model)
    if not has_open_batch(interface, conversion):
        return None
    if not converter.keeps_rows_apart(interface, conversion):
        return None
    _take_interface(model, load(path).model)
    with atomic.staging(path) as staged:
        save.write(model, staged, converter.data)
        try:
            check = verifier.run(source, staged, settings.without_budget())
            if check.passed and settings.has_budget:
                check = verifier.run(source, staged, settings)
        except ModelError:
            return None
        if not check.passed:
            return None
        install(staged, path)
    # The conversion's own notes are about a graph that is gone.
    notes = [NOTE]
    changes = {"looped": [], "grouped": [], "nodes_after": conversion.nodes_before, "notes": notes}
    return conversion.model_copy(update=changes), check


def _take_interface(model: ir.Model, converted: ir.Model) -> None:
    """Declare the inputs and outputs as the converted model does, and take its signature."""
    shapes = {v.name: v.shape for v in (*converted.graph.inputs, *converted.graph.outputs)}
    for node in model.graph:  # stored shapes use the original's names for sizes
        for value in node.outputs:
            value.shape = None
    for value in (*queries.data_inputs(model.graph), *model.graph.outputs):
        value.shape = shapes[value.name]
    model.metadata_props.update(converted.metadata_props)
