"""Find out whether an original takes a batch as it is."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from rebatch.discovery.mixing import MixingProbe
from rebatch.graph import queries
from rebatch.graph.dependence import dependents
from rebatch.graph.operators import is_random
from rebatch.results import Conversion
from rebatch.settings import Axis, ConvertSettings
from rebatch.signature.interface import Interface


def has_open_batch(interface: Interface, conversion: Conversion) -> bool:
    """Whether the original leaves each batch axis open, so that it has the converted interface."""
    specs = interface.inputs | interface.outputs
    return all(
        name in specs and (axis == "shared" or _is_open(interface, name, axis))
        for name, axis in conversion.axes.items()
    )


def _is_open(interface: Interface, name: str, axis: Axis) -> bool:
    shape = (interface.inputs.get(name) or interface.outputs[name]).shape
    if not isinstance(axis, int) or shape is None or axis >= len(shape):
        return False
    return not isinstance(shape[axis], int)


def keeps_rows_apart(
    original: Path, interface: Interface, settings: ConvertSettings, conversion: Conversion
) -> bool:
    """Whether the original runs on several rows at once, and gives each its own result.

    An input that has no batch axis in the original has one value for all of its rows.
    """
    axes: dict[str, Axis] = {
        name: "shared" if choice.axis == "new" else choice.axis
        for name, choice in conversion.inputs.items()
    }
    batched = [name for name, axis in axes.items() if axis != "shared"]
    if not batched or not all(_is_open(interface, name, axes[name]) for name in batched):
        return False
    if any(choice.axis == "new" for choice in conversion.outputs.values()):
        return False
    probe = MixingProbe(original, interface, settings.model_copy(update={"axes": axes}))
    return not _may_couple_rows(probe.original.model.graph, axes) and probe.keeps_rows_apart(axes)


def is_worth_a_note(settings: ConvertSettings, conversion: Conversion) -> bool:
    """A user who gives the axes is spared the test."""
    batched = (name for name, c in conversion.inputs.items() if isinstance(c.axis, int))
    return not all(name in settings.axes for name in batched)


def note(conversion: Conversion) -> str:
    """What to tell the user about an original that keeps its rows apart."""
    common = [name for name, choice in conversion.inputs.items() if choice.axis == "new"]
    condition = f", given one {' and one '.join(map(repr, common))} for all rows" if common else ""
    return (
        f"The original batches already{condition}: run on several rows at once, it kept them "
        "apart. Converting it gains little over calling it with the whole batch."
    )


def _may_couple_rows(graph: ir.Graph, axes: Mapping[str, Axis]) -> bool:
    """Whether the batch as a whole decides on a branch or a draw, which a few rows may not show."""
    reached = {value for value in graph.inputs if axes[value.name or ""] != "shared"}
    graphs = [graph, *(body for node in queries.nested(graph) for body in queries.subgraphs(node))]
    for inner in graphs:
        reached.update(dependents(inner, reached))
    for node in queries.nested(graph):
        deciding = {"If": node.inputs[:1], "Loop": node.inputs[:2]}.get(queries.operator(node), ())
        if is_random(node) or not reached.isdisjoint(deciding):
            return True
    return False
