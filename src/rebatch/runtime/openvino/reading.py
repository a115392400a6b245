"""Read an ONNX file into OpenVINO, and refuse what it would silently compute differently."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from rebatch.runtime.links import all_nodes, location_entries
from rebatch.runtime.openvino import indices
from rebatch.runtime.openvino.package import core, refusal, translated

# OpenVINO computes float64 in float32, and returns bfloat16 and float8 as arrays of other types.
_SUPPORTED_TYPE = re.compile(r"float|float16|bool|u?int(8|16|32|64)")
_RANDOM = ("Random", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class ReadModel:
    """OpenVINO merges and drops names, so its inputs and outputs are known by their positions."""

    model: Any
    inputs: dict[str, np.dtype[Any]]
    outputs: list[str]


def read(path: Path) -> ReadModel:
    """Nothing is read from the files after this has returned."""
    label = str(path)
    try:
        proto = onnx.load_model_from_string(content := path.read_bytes())
    except Exception as error:
        raise translated(error, "load", label) from error
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weights]
    outputs = [value.name for value in proto.graph.output]
    if reason := next(_obstacles(proto, [*inputs, *proto.graph.output]), None):
        raise refusal("load", label, reason)
    try:
        locations = {entry.value for entry in location_entries(proto)}
        changed = _clamp_trip_counts(proto) | _separate_outputs(proto.graph)
        content = proto.SerializeToString() if changed else content
        if locations:
            model = _read_with_data(path, content, locations, changed)
        else:
            model = core().read_model(content)
        indices.guard(model)
    except Exception as error:
        raise translated(error, "load", label) from error
    if (len(model.inputs), len(model.outputs)) != (len(inputs), len(outputs)):
        raise refusal("load", label, "it finds other inputs or outputs than the file declares")
    types = {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        for value in inputs
    }
    return ReadModel(model, types, outputs)


def _obstacles(proto: onnx.ModelProto, interface: Iterable[onnx.ValueInfoProto]) -> Iterator[str]:
    for value in interface:
        element = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
        if not value.type.HasField("tensor_type"):
            yield f"{value.name!r} is not a tensor"
        elif not _SUPPORTED_TYPE.fullmatch(element):
            yield f"{value.name!r} has the type {element}"
    for node in all_nodes(proto):
        if node.op_type.startswith(_RANDOM):
            yield f"it has random draws ({node.op_type}), which would not be new in every session"


def _clamp_trip_counts(proto: onnx.ModelProto) -> bool:
    """A negative count means no turn in ONNX, and no end in OpenVINO. Return True on a change."""
    nodes = list(all_nodes(proto))
    graphs = [proto.graph, *(a.g for node in nodes for a in node.attribute if a.HasField("g"))]
    constants = {tensor.name for graph in graphs for tensor in graph.initializer}
    constants |= {node.output[0] for node in nodes if node.op_type == "Constant"}
    changed = 0
    for body in [*(graph.node for graph in graphs), *(each.node for each in proto.functions)]:
        for position, node in reversed(list(enumerate(body))):
            if node.op_type == "Loop" and node.input[0] and node.input[0] not in constants:
                zero, count = f"rebatch/no_turn_{changed}", f"rebatch/turns_{changed}"
                value = onnx.numpy_helper.from_array(np.zeros((), np.int64))
                body.insert(position, onnx.helper.make_node("Max", [node.input[0], zero], [count]))
                body.insert(position, onnx.helper.make_node("Constant", [], [zero], value=value))
                node.input[0], changed = count, changed + 1
    return changed > 0


def _separate_outputs(graph: onnx.GraphProto) -> bool:
    """Rename each output that is an input too, or OpenVINO would overwrite the caller's array."""
    inputs = {value.name for value in graph.input}
    passed_through = [value for value in graph.output if value.name in inputs]
    for number, value in enumerate(passed_through):
        graph.node.append(
            onnx.helper.make_node("Identity", [value.name], [f"rebatch/out_{number}"])
        )
        value.name = graph.node[-1].output[0]
    return bool(passed_through)


def _read_with_data(path: Path, content: bytes, locations: set[str], changed: bool) -> Any:
    """OpenVINO refuses a link that leaves the model's folder, so linked files are copied first.

    So is the data of a model whose `content` has been `changed`, and is no longer that of `path`.
    """
    folder = path.absolute().parent.resolve()
    files = [folder / name for name in (path.name, *locations)]
    if not changed and path.suffix == ".onnx" and all(file.resolve() == file for file in files):
        return core().read_model(files[0])
    with tempfile.TemporaryDirectory(prefix="rebatch-") as scratch:
        for location in locations:
            copy = Path(scratch, location).resolve()
            if not copy.is_relative_to(Path(scratch).resolve()):
                raise ValueError(f"its data at {location!r} lies outside the model's folder")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / location, copy)
        with tempfile.NamedTemporaryFile(suffix=".onnx", dir=scratch) as model:
            model.write(content)
            model.flush()
            return core().read_model(model.name)
