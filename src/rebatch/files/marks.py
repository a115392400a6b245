"""Read the metadata by which a model shows that rebatch wrote it, and from which source.

Planning needs this and must not import onnx, so the top level of the protobuf is read directly.
That also steps over the weights without reading them.
"""

from __future__ import annotations

import json
from pathlib import Path

from rebatch.files import wire

# Each key holds JSON, whose `source` has the `name` and `sha256` of the model that it came from.
CONVERTED = "rebatch.signature"
OPTIMIZED = "rebatch.optimized"

_METADATA, _KEY, _VALUE = 14, 1, 2  # the numbers of these fields in onnx.proto


def of_source(name: str, sha256: str) -> str:
    """The value of a mark."""
    return json.dumps({"source": {"name": name, "sha256": sha256}})


def is_marked(path: Path) -> bool:
    return not _metadata(path).keys().isdisjoint((CONVERTED, OPTIMIZED))


def source(path: Path, mark: str) -> tuple[str, str] | None:
    """The name and hash of the model that this one was made from, if it has that mark."""
    try:
        origin = json.loads(_metadata(path)[mark])["source"]
        return origin["name"], origin["sha256"]
    except (KeyError, TypeError, ValueError):
        return None


def _metadata(path: Path) -> dict[str, str]:
    """Empty for anything but a whole protobuf message."""
    try:
        if not path.is_file():  # opening a pipe would wait for its writer
            return {}
        with path.open("rb") as file:
            entries = [
                {
                    part.number: wire.read(file, part.content).decode(errors="replace")
                    for part in wire.fields(file, field.content)
                }
                for field in wire.fields(file, wire.whole(file))
                if field.number == _METADATA
            ]
    except (OSError, ValueError):
        return {}
    return {entry.get(_KEY, ""): entry.get(_VALUE, "") for entry in entries}
