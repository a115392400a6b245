"""Find a model's random outputs, and write copies of it whose draws are seeded or pinned."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.files.save import write
from rebatch.graph import instrument, queries
from rebatch.graph.dependence import dependents
from rebatch.graph.editor import Editor
from rebatch.graph.operators import is_random
from rebatch.graph.prepare import require_opset

# A pinned draw lies this far into a uniform range, or this many deviations above a normal mean.
_PINNED_AT = 0.37
_CAST_LIKE_OPSET = 15
_DROPOUT_PREFIX = "rebatch.dropout."


def random_outputs(model: ir.Model, pinned: bool) -> set[str]:
    """The outputs that depend on a random draw. With `pinned`, only unpinnable draws count."""

    def draws(node: ir.Node) -> bool:
        random = filter(is_random, queries.nested([node]))
        return any(not (pinned and n.op_type.startswith("Random")) for n in random)

    affected = set(dependents(model.graph, is_source=draws))
    return {value.name or "" for value in model.graph.outputs if value in affected}


def has_dropout(model: ir.Model) -> bool:
    return any(map(_is_dropout, queries.nested(model.graph)))


def _is_dropout(node: ir.Node) -> bool:
    return node.op_type == "Dropout" and is_random(node)


def expand_dropout(source: Path, destination: Path) -> Path:
    """Write a copy in which each Dropout is a uniform draw and a product, so it can be pinned.

    This also avoids onnxruntime's Dropout kernel, which restarts its generator on consecutive
    seeds. A tensor's first element then gets nearly the same draw in every run, which would fail
    any test of distributions.
    """
    model = instrument.open_model(source)
    require_opset(model, _CAST_LIKE_OPSET)
    start, float32 = Editor(model.graph, _DROPOUT_PREFIX), ir.DataType.FLOAT
    for node in filter(_is_dropout, list(queries.nested(model.graph))):
        editor, (x, ratio, training) = start.before(node), node.inputs
        rate, active = (editor.cast(value, float32) for value in (ratio or 0.5, training))
        chance = editor.op("Sub", 1.0, editor.op("Mul", rate, active))
        kept = editor.op("Less", editor.op("RandomUniformLike", x, dtype=int(float32)), chance)
        gain = editor.op("Div", editor.cast(kept, float32), chance)
        editor.replace_node(node, editor.op("Mul", x, editor.op("CastLike", gain, x)), kept)
    return _save(model, destination)


def _save(model: ir.Model, destination: Path) -> Path:
    destination.parent.mkdir(exist_ok=True)
    write(model, destination)
    return destination


def seed_draws(source: Path, destination: Path, seed: int) -> Path:
    """Write a copy whose draws are repeatable. The runtime's global seed belongs to the caller.

    A node without a seed gets a common number plus its place in its graph, as it does in
    onnxruntime. Nodes that would get the same draws there therefore do so here.
    """
    model = instrument.open_model(source)
    # The attribute is a float32, which holds whole numbers up to 2**24.
    common = int(np.random.default_rng(seed).integers(1 << 20, 1 << 23))
    for graph in model.graphs():
        for place, node in enumerate(node for node in graph if node.op_type != "Constant"):
            if is_random(node) and "seed" not in node.attributes:
                kind = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
                node.attributes["seed"] = kind("seed", common + place)
    return _save(model, destination)


def pin(source: Path, destination: Path, fed: Iterable[str] = ()) -> Path:
    """Write a copy in which every normal and uniform draw is a fixed number."""
    model = instrument.open_model(source, fed)
    for node in queries.nested(model.graph):
        for name, number in _pinned_attributes(node).items():
            node.attributes.add(ir.AttrFloat32(name, number))
    return _save(model, destination)


def _pinned_attributes(node: ir.Node) -> dict[str, float]:
    if queries.operator(node).startswith("RandomNormal"):
        mean, scale = queries.attribute(node, "mean", 0.0), queries.attribute(node, "scale", 1.0)
        return {"mean": mean + _PINNED_AT * scale, "scale": 1e-30}
    if queries.operator(node).startswith("RandomUniform"):
        low, high = queries.attribute(node, "low", 0.0), queries.attribute(node, "high", 1.0)
        keeps_all = (node.name or "").startswith(_DROPOUT_PREFIX)
        return dict.fromkeys(("low", "high"), low if keeps_all else low + _PINNED_AT * (high - low))
    return {}
