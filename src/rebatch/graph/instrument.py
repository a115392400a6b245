"""Make copies of a model that return its intermediate values as extra outputs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from rebatch.files.load import outline
from rebatch.files.save import write
from rebatch.graph.dependence import dependents
from rebatch.graph.editor import Editor
from rebatch.graph.prepare import prepare, take_defaults
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings

_NOT_TENSORS = ("Sequence", "SplitToSequence", "Optional", "ZipMap")


def open_model(path: Path, fed: Iterable[str] = ()) -> ir.Model:
    """An input that has a default value becomes a weight, unless it is `fed`."""
    model = outline(path)
    take_defaults(model, fed)
    prepare(model)
    return model


def computed_values(model: ir.Model) -> dict[str, ir.Value]:
    """The main graph's tensors that depend on the input values, by name and in graph order."""
    return {
        value.name: value
        for value in dependents(model.graph, model.graph.inputs)
        if value.name and (node := value.producer()) and not node.op_type.startswith(_NOT_TENSORS)
    }


def expose(model: ir.Model, values: Iterable[ir.Value]) -> None:
    editor = Editor(model.graph, "rebatch.exposed.")
    for value in values:
        editor.tap(value)


def start_session(model: ir.Model, settings: RuntimeSettings) -> Session:
    """Start a session for a model in memory.

    The shapes of computed values are erased first, so that the runtime infers them itself.
    """
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        path = Path(folder, "instrumented.onnx")
        write(model, path)
        return Session(path, settings)
