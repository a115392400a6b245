"""Open a model whose data files are links to another folder, as in a download cache.

onnxruntime follows each link, and refuses a file that lies outside the model's folder. So it is
given the real paths, and a folder that holds them all. The weights are not copied.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

FOLDER_KEY = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class Resolved:
    content: bytes  # the model, with locations that are relative to `folder`
    folder: str
    locations: dict[str, str]  # the new location for each of the file's own


def is_refusal(error: Exception) -> bool:
    """onnxruntime checks the data of the main graph itself, and leaves a subgraph's to onnx."""
    return bool(re.search(r"External data path.*escapes|symbolic link", str(error)))


def resolve(path: Path) -> Resolved | None:
    """None if a location itself names another folder. Such a model stays refused."""
    proto = onnx.load_model_from_string(path.read_bytes())
    entries = location_entries(proto)
    given = {entry.value: Path(os.path.normpath(entry.value)) for entry in entries}
    if not given or any(p.is_absolute() or p.parts[:1] == ("..",) for p in given.values()):
        return None
    real = {name: (path.parent / location).resolve() for name, location in given.items()}
    folder = os.path.commonpath([file.parent for file in real.values()])
    locations = {name: file.relative_to(folder).as_posix() for name, file in real.items()}
    for entry in entries:
        entry.value = locations[entry.value]
    return Resolved(proto.SerializeToString(), folder, locations)


def location_entries(proto: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    """The entries that name a data file, in subgraphs and functions too."""
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    tensors = (*proto.graph.initializer, *_tensors(nodes))
    return [e for tensor in tensors for e in tensor.external_data if e.key == "location"]


def _tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.g.initializer)
            yield from _tensors(attribute.g.node)
