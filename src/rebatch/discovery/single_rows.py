"""Open two files as a pair, also if the original takes several rows at a time.

The result of such an original for one row is its first slot when every slot holds that row. A copy
that computes this takes its place in the pair, so that all checks treat it as any other original.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.discovery.slot_search import NotRows, find_slots
from rebatch.errors import MismatchError
from rebatch.files.load import load
from rebatch.files.save import write
from rebatch.graph import instrument
from rebatch.graph.prepare import require_opset, take_defaults
from rebatch.graph.shapes import shape_of
from rebatch.runtime.arrays import Array
from rebatch.sampling.pair import Grouped, ModelPair
from rebatch.settings import Axis, VerifySettings
from rebatch.signature.frozen import Frozen, Place, declared_frozen_axes, group_name
from rebatch.signature.interface import Interface, check_interfaces

_SLICE_OPSET = 10  # from here on, Slice has steps and takes its bounds as inputs


def open_pair(
    original: Path, batched: Path, settings: VerifySettings, one_row: bool = False
) -> ModelPair:
    """As `ModelPair.open`. The slots are found from the two files, whatever the converter found."""
    model, batched_interface = load(original).model, Interface.of(load(batched).model)
    if take_defaults(model, batched_interface.inputs):  # states, which the checks have to feed
        folder = tempfile.TemporaryDirectory(prefix="rebatch-")
        write(model, Path(folder.name, original.name))
        pair = open_pair(Path(folder.name, original.name), batched, settings, one_row)
        pair.scratch = folder
        return pair
    interface = Interface.of(model)
    del model
    check_interfaces(interface, batched_interface)
    if one_row or not (declared := declared_frozen_axes(interface, batched_interface)):
        return ModelPair.open(original, batched, settings, one_row)
    try:
        shown = settings.model_copy(update={"axes": settings.axes | declared})
        frozen = find_slots(original, interface, shown)
    except NotRows as error:
        raise MismatchError(f"the original {error.cause}") from error
    assert frozen is not None
    folder = tempfile.TemporaryDirectory(prefix="rebatch-")
    path = Path(folder.name, original.name)
    write(for_one_row(instrument.open_model(original), frozen), path)
    axes: dict[str, Axis] = {n: p.batch_axis if p else "shared" for n, p in frozen.inputs.items()}
    pair = ModelPair.open(path, batched, settings.model_copy(update={"axes": settings.axes | axes}))
    pair.grouped = Grouped(original, frozen, folder)
    return pair


def for_one_row(model: ir.Model, frozen: Frozen) -> ir.Model:
    """Change `model` so that it takes one row, copies it to all slots, and returns the first."""
    if any(place and place.merged for place in frozen.outputs.values()):
        require_opset(model, _SLICE_OPSET)
    graph, first, last = model.graph, ir.tape.Tape(), ir.tape.Tape()
    for value in graph.inputs:
        if place := frozen.inputs[value.name or ""]:
            shape = place.row_shape(shape_of(value), frozen.slots)
            value.shape, uses = ir.Shape(shape), list(value.uses())
            copies = _copies(first, value, place, frozen.slots)
            copies.name = group_name(value.name)
            for node, index in uses:
                node.replace_input_with(index, copies)
    rows = {value: value for value in graph.inputs}
    for k, value in enumerate(list(graph.outputs)):
        if value not in rows and (place := frozen.outputs[value.name or ""]):
            row = rows[value] = _first_slot(last, value, place, frozen.slots)
            row.type = value.type
            row.shape = ir.Shape(place.row_shape(shape_of(value), frozen.slots))
            row.name, value.name = value.name, group_name(value.name)
        graph.outputs[k] = rows.get(value, value)
    for k, node in enumerate([*first.nodes, *last.nodes]):
        node.name = f"rebatch/one_row/{k}"
        node.outputs[0].name = node.outputs[0].name or node.name
    graph.extend(last.nodes)
    graph.insert_before(graph[0], first.nodes)
    return model


def _copies(tape: ir.tape.Tape, row: ir.Value, place: Place, slots: int) -> ir.Value:
    if place.merged != "interleaved":
        return tape.op("Concat", [row] * slots, {"axis": place.axis})
    size = (shape_of(row) or [])[place.axis]
    assert isinstance(size, int)
    positions = _constant(tape, np.arange(size).repeat(slots))
    return tape.op("Gather", [row, positions], {"axis": place.axis})


def _first_slot(tape: ir.tape.Tape, group: ir.Value, place: Place, slots: int) -> ir.Value:
    zero = _constant(tape, [0])
    if not place.merged:
        return tape.op("Gather", [group, zero], {"axis": place.axis})
    axis, count = _constant(tape, [place.axis]), _constant(tape, [slots])
    size = tape.op("Gather", [tape.op("Shape", [group]), axis])
    if place.merged == "blocks":
        return tape.op("Slice", [group, zero, tape.op("Div", [size, count]), axis])
    return tape.op("Slice", [group, zero, size, axis, count])


def _constant(tape: ir.tape.Tape, numbers: Array | list[int]) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.asarray(numbers, np.int64))})
