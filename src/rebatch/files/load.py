"""Open a model, leaving its external weights on disk, or say what is wrong with the file."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from rebatch import limits
from rebatch.errors import ModelError, require_utf8
from rebatch.files import stamps, wire
from rebatch.files.maps import hide_maps
from rebatch.files.tensors import replace_tensors, stored_tensors

# Tensors up to this size are always kept in memory. Conversion has to read shapes, axes and scales,
# and every memory-mapped tensor would hold a file descriptor.
SMALL_TENSOR_BYTES = 1024
_LARGE_FILE_BYTES, _LARGE_TENSOR_BYTES = 32 << 20, 64 << 10
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of these fields in onnx.proto


@dataclass(frozen=True)
class ModelFile:
    path: Path
    model: ir.Model
    data_files: list[Path]

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.data_files]

    @functools.cached_property
    def sha256(self) -> str:
        return stamps.sha256(self.files)


def outline(path: Path) -> ir.Model:
    """A model to look at or to make a passing copy of. A large one's weights stay in its file."""
    return without_weights(path).model


def without_weights(path: Path) -> ModelFile:
    file = load(path, _parse_without_weights)
    # The weights that stay in the model's own file look like external data.
    return replace(file, data_files=[data for data in file.data_files if not data.samefile(path)])


def load(path: Path, parse: Callable[[Path], onnx.ModelProto] | None = None) -> ModelFile:
    require_utf8(path.absolute(), ModelError)
    model = _deserialize(path, (parse or _parse)(path))
    sizes: dict[Path, int] = {}
    replace_tensors(model, lambda tensor: _resolve_external(tensor, path, sizes))
    return ModelFile(path, model, sorted(sizes))


def data_locations(path: Path) -> list[Path]:
    """The data files that a model refers to, relative to its folder. They need not exist yet."""
    tensors = stored_tensors(_deserialize(path, _parse(path)))
    return sorted({_checked_location(t, path) for t in tensors if isinstance(t, ir.ExternalTensor)})


def _deserialize(path: Path, proto: onnx.ModelProto) -> ir.Model:
    _prepare_graph(proto.graph, path, depth=0)
    hide_maps(proto.graph)
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{path} is not a valid ONNX model: {cause}. Export it again.") from error


def _read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(512)
    except FileNotFoundError as error:
        raise ModelError(f"{path} does not exist. Check the path.") from error
    except IsADirectoryError as error:
        raise ModelError(f"{path} is a folder. Give a model file.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it.",
            [path],
        )


def _parse(path: Path) -> onnx.ModelProto:
    start = _read_start(path)
    _refuse_lfs_pointer(path, start)
    if not start:
        raise ModelError(f"{path} is empty. Download or export it again.")
    if b"<!doctype html" in start.lower() or b"<html" in start.lower():
        raise ModelError(
            f"{path} is a saved web page (HTML), not a model. Download the raw file instead."
        )
    if start.startswith(b"PK\x03\x04"):
        raise ModelError(
            f"{path} is a zip archive, such as a PyTorch checkpoint, not an ONNX model. "
            "Unpack it, or export it to ONNX."
        )
    if start[4:8] == b"ORTM":  # the identifier of onnxruntime's FlatBuffers schema
        raise ModelError(
            f"{path} is in onnxruntime's own ORT format, which holds a graph that is already "
            "optimised and cannot be turned back into ONNX. Convert the .onnx file that it was "
            "made from, and make a .ort file from the result."
        )
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(
            f"{path} is above 2 GB, the limit of one ONNX file. If it holds a model's weights, "
            "give the .onnx file that refers to it."
        )
    damaged = f"{path} is cut short, damaged or not an ONNX model"
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise _too_deep(path) from error
        raise ModelError(f"{damaged} ({error}). Download or export it again.") from error
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{damaged}: it has no outputs or no opset. Download or export it again.")
    return proto


def _parse_without_weights(path: Path) -> onnx.ModelProto:
    """Each large weight becomes an external tensor, whose data file is the model's own."""
    try:
        with path.open("rb") as file:
            if _LARGE_FILE_BYTES < len(whole := wire.whole(file)) <= onnx.checker.MAXIMUM_PROTOBUF:
                (graph,) = (field for field in wire.fields(file, whole) if field.number == _GRAPH)
                weights = {
                    field: data
                    for field in wire.fields(file, graph.content)
                    if field.number == _INITIALIZER and len(field.content) > _LARGE_TENSOR_BYTES
                    for data in wire.fields(file, field.content)
                    if data.number == _RAW_DATA
                }
                proto = onnx.ModelProto.FromString(wire.read(file, whole, [graph]))
                proto.graph.ParseFromString(wire.read(file, graph.content, weights))
                for field, data in weights.items():
                    tensor = proto.graph.initializer.add()
                    tensor.ParseFromString(wire.read(file, field.content, [data]))
                    tensor.data_location = onnx.TensorProto.EXTERNAL
                    tensor.external_data.add(key="location", value=path.name)
                    tensor.external_data.add(key="offset", value=str(data.content.start))
                if proto.graph.output and proto.opset_import:
                    return proto
    except (OSError, ValueError, DecodeError):
        pass  # reading the whole file says what is wrong with it
    return _parse(path)


def _too_deep(path: Path) -> ModelError:
    return ModelError(
        f"{path} has graphs nested more than {limits.MAX_NESTING} deep, which is the limit. "
        "Export it with flatter control flow."
    )


def _prepare_graph(graph: onnx.GraphProto, path: Path, depth: int) -> None:
    """Check the nesting, and make sparse initializers dense, since onnx-ir would drop them."""
    if depth > limits.MAX_FILE_NESTING:
        raise _too_deep(path)
    for sparse in graph.sparse_initializer:
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        where = np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)
        dense[where] = values
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    graph.ClearField("sparse_initializer")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _prepare_graph(attribute.g, path, depth + 1)


def _checked_location(tensor: ir.ExternalTensor, path: Path) -> Path:
    location = Path(os.path.normpath(tensor.location))
    if location.is_absolute() or location.parts[:1] == ("..",):
        raise ModelError(
            f"{path} keeps tensor {tensor.name!r} at the location {str(tensor.location)!r}, "
            "outside the model's folder. Save the model with its data beside it."
        )
    return location


def _resolve_external(
    tensor: ir.TensorProtocol, path: Path, sizes: dict[Path, int]
) -> ir.TensorProtocol:
    """Point an external tensor at its data file, check that file, and add its size to `sizes`."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    data = path.absolute().parent / _checked_location(tensor, path)
    if data not in sizes:
        if not data.is_file():
            raise ModelError(
                f"{path} needs the data file {data}, which is missing. Copy it there.", [data]
            )
        _refuse_lfs_pointer(data, _read_start(data))
        sizes[data] = data.stat().st_size
    if (tensor.offset or 0) + tensor.nbytes > sizes[data]:
        raise ModelError(
            f"{data}, a data file of {path}, is cut short: tensor {tensor.name!r} lies past its "
            "end. Copy it again.",
            [data],
        )
    # Given an absolute path and no base folder, onnx-ir accepts symbolic and hard links, which
    # download caches and snapshot backups rely on.
    resolved = ir.ExternalTensor(
        data, tensor.offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name
    )
    if resolved.nbytes > SMALL_TENSOR_BYTES:
        return resolved
    return ir.external_data.convert_tensors_from_external([resolved])[0]
