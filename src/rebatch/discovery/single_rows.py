"""Open two files as a pair, also if the original takes several rows at a time.

The result of such an original for one row is its first slot when every slot holds that row. A copy
that computes this takes its place in the pair, so that all checks treat it as any other original.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.discovery.fixed_batch import NotRows, find_slots
from rebatch.discovery.hidden_batch import find_hidden_slots
from rebatch.errors import MismatchError
from rebatch.files.load import outline
from rebatch.files.save import write
from rebatch.graph import instrument
from rebatch.graph.editor import Editor
from rebatch.graph.prepare import require_opset, take_defaults
from rebatch.graph.shapes import shape_of
from rebatch.sampling.pair import Grouped, ModelPair
from rebatch.settings import Axis, VerifySettings
from rebatch.signature.axes import says_batch
from rebatch.signature.frozen import Frozen, Place, declared_frozen_axes, group_name
from rebatch.signature.interface import Interface, check_interfaces

_SLICE_OPSET = 10  # from here on, Slice has steps and takes its bounds as inputs


def open_pair(
    original: Path, batched: Path, settings: VerifySettings, one_row: bool = False
) -> ModelPair:
    """As `ModelPair.open`. The slots are found from the two files, whatever the converter found."""
    model, batched_interface = outline(original), Interface.of(outline(batched))
    if take_defaults(model, batched_interface.inputs):  # states, which the checks have to feed
        folder = tempfile.TemporaryDirectory(prefix="rebatch-")
        write(model, Path(folder.name, original.name))
        pair = open_pair(Path(folder.name, original.name), batched, settings, one_row)
        pair.scratch = folder
        return pair
    interface = Interface.of(model)
    check_interfaces(interface, batched_interface)
    try:
        frozen = None if one_row else _slots(original, interface, batched_interface, settings)
    except NotRows as error:
        raise MismatchError(f"the original {error.cause}") from error
    if frozen is None:
        return ModelPair.open(original, batched, settings, one_row)
    folder = tempfile.TemporaryDirectory(prefix="rebatch-")
    path = Path(folder.name, original.name)
    write(for_one_row(instrument.open_model(original), frozen), path)
    axes: dict[str, Axis] = {n: p.batch_axis if p else "shared" for n, p in frozen.inputs.items()}
    pair = ModelPair.open(path, batched, settings.model_copy(update={"axes": settings.axes | axes}))
    pair.grouped = Grouped(original, frozen, folder)
    return pair


def _slots(
    original: Path, interface: Interface, batched: Interface, settings: VerifySettings
) -> Frozen | None:
    """The original's slots, if the batched file takes each of them for a row."""
    if declared := declared_frozen_axes(interface, batched):
        shown = settings.model_copy(update={"axes": settings.axes | declared})
        return find_slots(original, interface, shown)
    group = {
        name: axis
        for name, spec in interface.inputs.items()
        if spec.shape and len(spec.shape) == len(shape := batched.inputs[name].shape or [])
        for axis, size in enumerate(spec.shape)
        if not isinstance(size, int) and says_batch(shape[axis])
    }
    frozen = find_hidden_slots(original, interface, settings, group, broadcast=True)
    for name, place in frozen.outputs.items() if frozen else ():
        shape = batched.outputs[name].shape or []
        if not place or place.merged:
            continue
        if len(shape) != place.rank or isinstance(shape[place.axis], int):
            return None  # the file returns all slots for each row, as a broadcast does
    return frozen


def for_one_row(model: ir.Model, frozen: Frozen) -> ir.Model:
    """Change `model` so that it takes one row, copies it to all slots, and returns the first."""
    if any(place and place.merged for place in frozen.outputs.values()):
        require_opset(model, _SLICE_OPSET)
    graph, slots = model.graph, frozen.slots
    editor = Editor(graph, "rebatch/one_row/")
    for value in graph.inputs:
        if place := frozen.inputs[value.name or ""]:
            value.shape = ir.Shape(place.row_shape(shape_of(value), slots))
            here = editor.after(value)
            copies = _copies(here, value, place, slots)
            copies.name = group_name(value.name)
            here.replace_uses(value, copies)
    for value in dict.fromkeys(graph.outputs):
        if not value.is_graph_input() and (place := frozen.outputs[value.name or ""]):
            row = _first_slot(editor, value, place, slots)
            editor.replace_output(value, row)
            row.shape = ir.Shape(place.row_shape(shape_of(value), slots))
            value.name = group_name(row.name)
    return model


def _copies(editor: Editor, row: ir.Value, place: Place, slots: int) -> ir.Value:
    if place.merged != "interleaved":
        return editor.op("Concat", *[row] * slots, axis=place.axis)
    size = (shape_of(row) or [])[place.axis]
    assert isinstance(size, int)
    return editor.op("Gather", row, np.arange(size, dtype=np.int64).repeat(slots), axis=place.axis)


def _first_slot(editor: Editor, group: ir.Value, place: Place, slots: int) -> ir.Value:
    if not place.merged:
        return editor.op("Gather", group, [0], axis=place.axis)
    size = editor.op("Gather", editor.op("Shape", group), [place.axis])
    if place.merged == "blocks":
        return editor.op("Slice", group, [0], editor.op("Div", size, [slots]), [place.axis])
    return editor.op("Slice", group, [0], size, [place.axis], [slots])
