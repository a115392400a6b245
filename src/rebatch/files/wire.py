"""Walk the fields of an ONNX file without reading its weights, and without importing onnx."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

_NUMBER, _BYTES = 0, 2  # protobuf's wire types


class Field(NamedTuple):
    """A field that holds bytes, such as a text or another message."""

    number: int  # as in onnx.proto
    start: int  # where its header begins in the file
    content: range


def whole(file: BinaryIO) -> range:
    return range(os.fstat(file.fileno()).st_size)


def fields(file: BinaryIO, message: range) -> list[Field]:
    """Raises `ValueError` unless this part of the file is a whole message."""
    found = []
    file.seek(message.start)
    while (start := file.tell()) < message.stop:
        number, kind = divmod(_varint(file), 8)
        value = _varint(file)
        if kind == _BYTES and file.tell() + value <= message.stop:
            found.append(Field(number, start, range(file.tell(), file.seek(value, os.SEEK_CUR))))
        elif kind != _NUMBER or not number:
            raise ValueError("not a field of an ONNX model")
    return found


def read(file: BinaryIO, part: range, without: Iterable[Field] = ()) -> bytes:
    """A part of the file. A message that is read without some of its fields is still one."""
    pieces, start = [], part.start
    for stop, after in [*((f.start, f.content.stop) for f in without), (part.stop, part.stop)]:
        file.seek(start)
        pieces.append(file.read(stop - start))
        start = after
    return b"".join(pieces)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        [byte] = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf number")
