"""Find the slots of a model that declares its batch as open, but was traced at a batch above 1."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from rebatch.discovery.fixed_batch import NotRows, find_slots
from rebatch.discovery.original import Original
from rebatch.errors import RebatchError
from rebatch.graph import queries
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.shapes import Dims, dims_of
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import RunError
from rebatch.settings import ConvertSettings
from rebatch.signature.doubts import InputAxes
from rebatch.signature.frozen import Frozen
from rebatch.signature.interface import Interface
from rebatch.signature.trace import batch_axes

_MAX_SIZES = 4


def find_hidden_slots(
    path: Path, interface: Interface, settings: ConvertSettings, group: InputAxes, broadcast: bool
) -> Frozen | None:
    """Place the slots, if the original takes only one size above 1 on the open axes of `group`.

    Some originals also take a single row, which they `broadcast` to that size. They count only if
    that is asked for. For any other, this raises `NotRows` if the slots interact or are unlike.
    """
    original = Original(path, interface, settings)
    if not group or not (sizes := _suspected_sizes(original, group)):
        return None
    single = _accepted_call(original, _pinned(interface, group, 1))
    if single and (not broadcast or all(_runs(original, single, group, n) for n in (2, 3))):
        return None
    for size in sizes:
        pinned = _pinned(interface, group, size)
        call = single or _accepted_call(original, pinned)
        if not call or not _runs(original, call, group, size):
            continue
        if any(_runs(original, call, group, other) for other in (size + 1, 2 * size)):
            return None
        first = next((name for name in group if name in settings.axes), next(iter(group)))
        axes = settings.axes | {first: group[first]}
        try:
            return find_slots(path, pinned, settings.model_copy(update={"axes": axes}))
        except NotRows as error:
            if single:
                return None
            shapes = ", ".join(f"{name}: {{shape: {list(call[name].shape)}}}" for name in group)
            advice = f"Give their shape too, as `inputs: {{{shapes}}}` in the config."
            error.args = (f"{error} {advice}",)
            raise
    return None


def _pinned(interface: Interface, group: InputAxes, size: int) -> Interface:
    inputs = dict(interface.inputs)
    for name, axis in group.items():
        shape = [size if k == axis else own for k, own in enumerate(inputs[name].shape or ())]
        inputs[name] = replace(inputs[name], shape=shape)
    return replace(interface, inputs=inputs)


def _accepted_call(original: Original, interface: Interface) -> Row | None:
    try:
        return original.whole_calls(interface, {}, 1)[0][0]
    except RebatchError:
        return None


def _runs(original: Original, call: Row, group: InputAxes, size: int) -> bool:
    """Whether the original takes `size` entries, which are copies of those in `call`."""
    resized = {name: call[name].take(range(size), group[name], mode="wrap") for name in group}
    try:
        original.session.run(call | resized)
    except RunError:
        return False
    return True


def _suspected_sizes(original: Original, group: InputAxes) -> list[int]:
    """The fixed sizes that the open axes meet in the graph, the commonest first."""
    model, interface = original.model, original.interface
    graph = model.graph
    shapes = {value: interface.inputs[value.name or ""].shape for value in graph.inputs}
    ShapeAnalysis(model.opset_imports).annotate_for(graph, shapes)
    trace = original.trace(group)
    met = list(trace.grown_to)
    leading = (spec.shape[0] for spec in interface.outputs.values() if spec.shape)
    met += [size for size in leading if isinstance(size, int)]
    for node in graph:
        if (first := queries.optional_input(node, 0)) and trace.arrivals.get(first):
            met += _sizes_forced_by(node)
    return [size for size, _ in Counter(n for n in met if n > 1).most_common(_MAX_SIZES)]


def _sizes_forced_by(node: ir.Node) -> Iterator[int]:
    """The batch sizes that fit a node's constants, such as a first state or a new shape."""
    for index, axis in batch_axes(node).items():
        yield from filter(None, (dims_of(queries.optional_input(node, index)) or ())[axis:][:1])
    if queries.operator(node) == "Reshape" and (target := queries.integers(node, "shape", 1)):
        yield from _ratios(dims_of(node.inputs[0]) or (), target)


def _ratios(source: Dims, target: list[int]) -> set[int]:
    """What an open size may be, if the first axes of `source` hold as much as those of `target`."""
    fixed = [size for size in source if size]
    known = list(itertools.takewhile(lambda size: size > 0, target))
    wholes = [math.prod(known[:k]) for k in range(1, len(known) + 1)]
    parts = [math.prod(fixed[:k]) for k in range(len(fixed) + 1)]
    if known == target and len(fixed) == len(source) - 1:
        wholes, parts = wholes[-1:], parts[-1:]
    return {whole // part for whole in wholes for part in parts if whole % part == 0}
