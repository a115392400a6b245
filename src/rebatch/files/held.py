"""Keep hold of a model's files, so that they can be read after they were replaced or deleted."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path

from rebatch.errors import UsageError

_MOST_OPEN = 8  # another tool may have written a data file for each of thousands of tensors


class HeldFiles:
    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths = {name: path.absolute() for name, path in paths.items()}
        self._stamps = {name: _stamp(path.stat()) for name, path in paths.items()}
        self._open = {name: os.open(paths[name], os.O_RDONLY) for name in [*paths][:_MOST_OPEN]}
        for descriptor in self._open.values():
            weakref.finalize(self, os.close, descriptor)

    def read(self) -> dict[str, bytes]:
        return {name: self._content(name) for name in self._paths}

    def _content(self, name: str) -> bytes:
        path, held = self._paths[name], self._open.get(name)
        with (
            contextlib.suppress(FileNotFoundError),
            path.open("rb") if held is None else os.fdopen(os.dup(held), "rb") as file,
        ):
            status = os.fstat(file.fileno())
            if _stamp(status) == self._stamps[name]:
                if not status.st_size:
                    return b""
                # Reading would move a position that the processes of a fork have in common.
                return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:]
        raise UsageError(
            f"{path} has changed since it was loaded, so a copy would run another model. Load it "
            "again, and assign the old runner's `state` to the new one."
        )


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
