"""Read the metadata by which a model shows that rebatch wrote it, and from which source.

Planning needs this and must not import onnx, so the top level of the protobuf is read directly.
That also steps over the weights without reading them.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import BinaryIO

# Each key holds JSON, whose `source` has the `name` and `sha256` of the model that it came from.
CONVERTED = "rebatch.signature"
OPTIMIZED = "rebatch.optimized"

# Protobuf's wire types, and the numbers of the fields in onnx.proto.
_NUMBER, _BYTES = 0, 2
_METADATA, _KEY, _VALUE = 14, 1, 2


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
                {number: _text(file, span) for number, span in _fields(file, entry)}
                for field, entry in _fields(file, range(os.fstat(file.fileno()).st_size))
                if field == _METADATA
            ]
    except (OSError, ValueError):
        return {}
    return {entry.get(_KEY, ""): entry.get(_VALUE, "") for entry in entries}


def _fields(file: BinaryIO, message: range) -> list[tuple[int, range]]:
    """The number and place of each of a message's fields that holds bytes."""
    fields = []
    file.seek(message.start)
    while file.tell() < message.stop:
        number, kind = divmod(_varint(file), 8)
        value = _varint(file)
        if kind == _BYTES and file.tell() + value <= message.stop:
            fields.append((number, range(file.tell(), file.seek(value, os.SEEK_CUR))))
        elif kind != _NUMBER or not number:
            raise ValueError("not a field of an ONNX model")
    return fields


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf number")


def _text(file: BinaryIO, span: range) -> str:
    file.seek(span.start)
    return file.read(len(span)).decode(errors="replace")
