"""Copies of a model that show the values inside it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from rebatch import graphs
from rebatch.engine.prepare import prepare
from rebatch.files.load import load
from rebatch.files.save import write
from rebatch.runtime import Session
from rebatch.settings import RuntimeSettings


def open_model(path: Path) -> ir.Model:
    model = load(path).model
    prepare(model)
    return model


def computed(model: ir.Model) -> dict[str, ir.Value]:
    """The main graph's tensors that depend on its inputs' content, in the order they are made."""
    differing = set(model.graph.inputs)
    found: dict[str, ir.Value] = {}
    for node in model.graph:
        if node.op_type not in ("Shape", "Size") and not differing.isdisjoint(
            graphs.operands(node)
        ):
            differing.update(node.outputs)
            if not node.op_type.startswith(("Sequence", "SplitToSequence", "Optional", "ZipMap")):
                found |= {value.name: value for value in node.outputs if value.name}
    return found


def expose(model: ir.Model, values: Iterable[ir.Value]) -> None:
    for value in values:
        if not value.is_graph_output():
            model.graph.outputs.append(value)


def start(model: ir.Model, settings: RuntimeSettings) -> Session:
    """A session for a model in memory, whose shapes are left to the runtime to find."""
    for node in graphs.nested(model.graph):
        for value in node.outputs:
            if value.graph is model.graph:
                value.shape = None
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        path = Path(folder, "instrumented.onnx")
        write(model, path)
        return Session(path, settings)
