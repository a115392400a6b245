"""Write a model and its data files so that a reader sees either the earlier or the new model.

Data files are named after their content. A new model therefore never overwrites the data of the
one that it replaces, and renaming the model file replaces the whole model atomically.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from rebatch.errors import UsageError, quoted
from rebatch.files import atomic
from rebatch.files.install import install
from rebatch.files.layout import data_name, written_files
from rebatch.files.load import SMALL_TENSOR_BYTES
from rebatch.files.maps import restore_maps
from rebatch.files.tensors import replace_tensors, stored_tensors
from rebatch.settings import DATA_MODES, DataMode

_INLINE_LIMIT = 2_000_000_000  # protobuf stops at 2 GiB; the rest is room for the graph
# External weights above this size stay external, as embedding them takes several times the memory.
_KEEP_EXTERNAL_BYTES = 128 << 20
_ALIGNMENT = 1 << 16  # lets onnxruntime memory-map large tensors on every platform


def check_destination(destination: Path, sources: Iterable[Path]) -> None:
    """Replacing a model removes its data files too, which a copy of it may use."""
    for source, replaced in itertools.product(sources, written_files(destination)):
        if replaced.exists() and source.exists() and replaced.samefile(source):
            raise UsageError(
                f"The destination {replaced} is the source {source}, and originals are never "
                "written to. Choose another destination."
            )


def save(model: ir.Model, destination: Path, data: DataMode = "auto") -> None:
    with atomic.staging(destination) as staged:
        write(model, staged, data)
        install(staged, destination)


def write(model: ir.Model, path: Path, data: DataMode = "auto") -> None:
    """Write `model` without changing it. This is not atomic, so use a temporary folder."""
    if data not in DATA_MODES:
        raise UsageError(f"external_data is {data!r}. Choose from {quoted(DATA_MODES)}.")
    tensors = stored_tensors(model)
    external = {}
    if data != "auto" or _needs_data_file(tensors):
        external = _write_data(tensors, path, per_tensor=data == "per-tensor")
    stored = [external[k] if k in external else _in_memory(t) for k, t in enumerate(tensors)]
    replacements, originals = iter(stored), iter(tensors)
    replace_tensors(model, lambda _: next(replacements))
    try:
        proto = ir.serde.serialize_model(model)
        restore_maps(proto.graph)
        path.write_bytes(proto.SerializeToString())
    finally:
        replace_tensors(model, lambda _: next(originals))


def _needs_data_file(tensors: list[ir.TensorProtocol]) -> bool:
    on_disk = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
    total = sum(tensor.nbytes for tensor in tensors)
    return on_disk > _KEEP_EXTERNAL_BYTES or total > _INLINE_LIMIT


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.ExternalTensor):
        return ir.external_data.convert_tensors_from_external([tensor])[0]
    return tensor


class _HashingWriter:
    """Hashes what is written to a file. It has no `fileno`, so onnx-ir writes to it in chunks."""

    def __init__(self, file: BinaryIO, update_hash: Callable[[bytes], None]) -> None:
        self.file, self.update_hash = file, update_hash

    def write(self, data: bytes) -> int:
        self.update_hash(data)
        return self.file.write(data)


def _write_data(
    tensors: list[ir.TensorProtocol], path: Path, per_tensor: bool
) -> dict[int, ir.ExternalTensor]:
    """Write the large tensors beside `path`, and return a reference to each by its index."""
    large = {
        index: tensor
        for index, tensor in enumerate(tensors)
        if tensor.nbytes > SMALL_TENSOR_BYTES and tensor.dtype != ir.DataType.STRING
    }
    if not large:
        return {}
    scratch = path.with_name(".data")
    if per_tensor:
        scratch.mkdir()
    digest = hashlib.sha256(bytes([per_tensor]))
    places: dict[int, tuple[str, int]] = {}
    for index, tensor in large.items():
        # The number keeps names distinct, even where the file system ignores case.
        safe = re.sub(r"[^A-Za-z0-9_.-]", "_", tensor.name or "tensor")[:80]
        member = f"{len(places):05}_{safe}.bin" if per_tensor else ""
        with (scratch / member).open("ab") as file:
            file.write(bytes(-file.tell() % (_ALIGNMENT if tensor.nbytes > 1 << 20 else 64)))
            places[index] = member, file.tell()
            digest.update(repr(places[index]).encode())
            tensor.tofile(_HashingWriter(file, digest.update))  # type: ignore[attr-defined]
    name = data_name(path, digest.hexdigest())
    scratch.replace(path.with_name(name))
    return {
        index: ir.ExternalTensor(
            Path(name, member).as_posix(),
            offset,
            large[index].nbytes,
            large[index].dtype,
            shape=ir.Shape(large[index].shape.numpy()),
            name=large[index].name or "",
        )
        for index, (member, offset) in places.items()
    }
