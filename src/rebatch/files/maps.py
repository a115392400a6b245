"""Preserve ONNX map types, which onnx-ir cannot represent, from loading a model to saving it.

A scikit-learn classifier, for example, returns its scores as a sequence of maps.
"""

from __future__ import annotations

import onnx

_KEY = "rebatch.map_type"


def hide_maps(graph: onnx.GraphProto) -> None:
    """Declare each map as a sequence, keeping its real type in the value's metadata."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        item = value.type.sequence_type.elem_type
        if value.type.HasField("map_type") or item.HasField("map_type"):
            value.metadata_props.add(key=_KEY, value=value.type.SerializeToString().hex())
            tensor = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
            value.type.CopyFrom(onnx.helper.make_sequence_type_proto(tensor))


def restore_maps(graph: onnx.GraphProto) -> None:
    """Undo `hide_maps`."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        for entry in [entry for entry in value.metadata_props if entry.key == _KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
