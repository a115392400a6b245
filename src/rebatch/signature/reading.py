"""Read the batch axes from a batched file alone, without its original."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.shapes import Shape, Size
from rebatch.results import Execution
from rebatch.runtime.shares import RowAxes
from rebatch.settings import Axis
from rebatch.signature.axes import BATCH, batch_candidates, is_batch_name, lengths_name, says_batch
from rebatch.signature.interface import Interface
from rebatch.signature.metadata import Signature
from rebatch.signature.rows import row_axes


def fits_signature(interface: Interface, signature: Signature) -> bool:
    """Whether the file still has the inputs, outputs and open axes that its signature lists."""
    if list(interface.inputs) != list(signature.inputs):
        return False
    if set(interface.outputs) != set(signature.outputs):
        return False
    for name, axis in signature.inputs.items():
        shape, at = interface.inputs[name].shape, 0 if axis == "new" else axis
        if shape is not None and isinstance(at, int) and at not in _open_axes(shape):
            return False
    return True


def asked_execution(model: ir.Model, label: object) -> Execution | None:
    """How a file asks to be run. `label` names it in an error."""
    signature = Signature.read(model.metadata_props, label)
    fits = signature is not None and fits_signature(Interface.of(model), signature)
    return signature.execution if signature and fits else None


def signed_axes(model: ir.Model, label: object) -> RowAxes | None:
    """The axes on which the runner divides a file's rows, or None if it has no signature."""
    if (signature := Signature.read(model.metadata_props, label)) is None:
        return None
    lists = [value.name or "" for value in model.graph.outputs if not queries.is_tensor(value)]
    return row_axes(signature.inputs, signature.outputs, lists)


def ragged_outputs(graph: ir.Graph, signature: Signature | None) -> list[str]:
    """The outputs that conversion has padded, and for which it added an output of lengths.

    An original may have such a pair of names too, as speech models do. Where no signature tells
    them apart, the added lengths are known by how they are computed: from a per-row loop's shapes.
    """
    if signature and signature.ragged is not None:
        return signature.ragged
    outputs = {value.name or "": value for value in graph.outputs}
    return [name for name in outputs if _picks_from_loop(outputs.get(lengths_name(name)))]


def _picks_from_loop(value: ir.Value | None) -> bool:
    path: list[str] = []
    while value is not None and (node := value.producer()) and len(path) < 2:
        path += [] if node.op_type == "Identity" else [node.op_type]
        value = node.inputs[0] if node.inputs else None
    return path == ["Gather", "Loop"]


def declared_axes(interface: Interface) -> dict[str, Axis]:
    """The axes of a file with no signature. A tensor that lacks the batch is shared."""
    shapes = [spec.shape or [] for spec in interface.inputs.values()]
    names = [size for shape in shapes for size in shape if is_batch_name(size)]
    clear = [name for name in names if says_batch(name)]
    batch = BATCH if BATCH in names else next(iter(clear or names), None)
    tensors = interface.outputs | interface.inputs
    return {name: _axis(spec.shape, batch) for name, spec in tensors.items()}


def _axis(shape: Shape | None, batch: Size) -> Axis:
    if shape is None:
        return 0
    if batch is not None and batch in shape:
        return shape.index(batch)
    likely = [axis for axis in batch_candidates(shape) if axis in _open_axes(shape)]
    # rebatch gives every batch axis this name. Other exporters leave some of them unnamed.
    return likely[0] if likely and batch != BATCH else "shared"


def _open_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
