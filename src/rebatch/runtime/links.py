"""Open a model whose data files are links to another folder, as in a download cache.

onnxruntime follows each link, and refuses a file that lies outside the model's folder. So it is
given the real paths, and a folder that holds them all. The weights are not copied.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

FOLDER_KEY = "session.model_external_initializers_file_folder_path"
_LOCATION = onnx.StringStringEntryProto(key="location").SerializeToString()


@dataclass(frozen=True)
class Resolved:
    content: bytes  # the model, with locations that are relative to `folder`
    folder: str
    locations: dict[str, str]  # the new location for each of the file's own


def resolve(path: Path) -> Resolved | None:
    """None if no data file is a link. A location that names another folder stays refused."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_LOCATION) < 0:  # parsing would copy all the weights that the file holds
            return None
        proto = onnx.load_model_from_string(content[:])
    entries, home = location_entries(proto), path.parent.resolve()
    given = {entry.value: Path(os.path.normpath(entry.value)) for entry in entries}
    if any(p.is_absolute() or p.parts[:1] == ("..",) for p in given.values()):
        return None
    real = {name: (home / location).resolve() for name, location in given.items()}
    if all(real[name] == home / location for name, location in given.items()):
        return None
    folder = os.path.commonpath([file.parent for file in real.values()])
    locations = {name: file.relative_to(folder).as_posix() for name, file in real.items()}
    for entry in entries:
        entry.value = locations[entry.value]
    return Resolved(proto.SerializeToString(), folder, locations)


def location_entries(proto: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    """The entries that name a data file, in subgraphs and functions too."""
    tensors = list(proto.graph.initializer)
    for node in all_nodes(proto):
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.g.initializer]
    return [e for tensor in tensors for e in tensor.external_data if e.key == "location"]


def all_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    waiting = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    while waiting:
        node = waiting.pop()
        yield node
        waiting += [inner for attribute in node.attribute for inner in attribute.g.node]
