"""Make a run fail on an index that is out of range, as it does on onnxruntime's CPU.

OpenVINO's own operators return zeros for one, or read and write outside the tensor.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rebatch.runtime.faults import CHECK
from rebatch.runtime.openvino.package import openvino

# For each of OpenVINO's operators, the inputs that hold its indices and its axis. The importer
# builds every ONNX operator that takes indices from these.
_ALONG_AXIS = {
    "Gather": (1, 2),
    "GatherElements": (1, None),
    "ScatterElementsUpdate": (1, 3),
    "ScatterUpdate": (1, 3),
    "ROIAlign": (2, None),
}
_BY_TUPLES = ("GatherND", "ScatterNDUpdate")
_BODIES = {
    "If": ("get_then_body", "get_else_body"),
    "Loop": ("get_function",),
    "TensorIterator": ("get_function",),
}


def guard(model: Any) -> None:
    """Put a check in front of each operator that takes indices, in subgraphs too."""
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        for body in _BODIES.get(kind, ()):
            guard(getattr(node, body)())
        if kind in _ALONG_AXIS or kind in _BY_TUPLES:
            _guard_node(node, kind)


def _guard_node(node: Any, kind: str) -> None:
    op = openvino().opset13
    place, axis_place = _ALONG_AXIS.get(kind, (1, None))
    data, indices = node.input_value(0), node.input_value(place)
    attributes = node.get_attributes()
    if kind in _BY_TUPLES:  # a tuple has an index for each of the first axes after `batch_dims`
        first = np.int64(attributes.get("batch_dims", 0))
        depth = op.gather(op.shape_of(indices), np.int64(-1), 0)
        axes = op.range(first, op.add(depth, first), np.int64(1), "i64")
    elif axis_place is None:
        axes = op.constant(np.int64(attributes.get("axis", 0)))
    else:
        axes = node.input_value(axis_place).get_node()
    if _is_known_to_fit(data, indices.get_node(), axes):
        return
    sizes, given = op.gather(op.shape_of(data), axes, 0), op.convert(indices, "i64")
    lowest = np.int64(0) if kind == "ROIAlign" else op.negative(sizes)
    outside = op.logical_or(op.less(given, lowest), op.greater_equal(given, sizes))
    # The appended value keeps the list from being empty, and stands for "none is outside".
    listed = op.concat([op.reshape(outside, [-1], False), op.constant(np.array([False]))], 0)
    fault = op.convert(op.reduce_logical_or(listed, [0]), "i64")
    # One element does not fit the shape [2, 2]. OpenVINO removes a Reshape that keeps the rank.
    check = op.reshape(np.zeros(1, np.int64), op.add(fault, np.ones(2, np.int64)), False)
    check.set_friendly_name(
        f"{CHECK}An index of the node {node.get_friendly_name()} is out of range."
    )
    # Runs that are queued behind one that fails may get past the check, and must do no harm.
    safe = op.add(op.select(outside, np.int64(0), given), op.reduce_sum(check, [0, 1]))
    node.input(place).replace_source_output(safe.output(0))


def _is_known_to_fit(data: Any, indices: Any, axis: Any) -> bool:
    """Most indices are constants that pick a size out of a shape, and those need no check."""
    shape = data.get_partial_shape()
    if {indices.get_type_name(), axis.get_type_name()} != {"Constant"} or shape.rank.is_dynamic:
        return False
    size = shape[axis.data.item()].get_min_length()
    return bool(((-size <= indices.data) & (indices.data < size)).all())
