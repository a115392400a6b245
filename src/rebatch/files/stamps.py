"""Detect changed files, either quickly from `stat` or with certainty from a content hash."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path

MISSING = "missing"


def stamp(path: Path) -> str:
    """A fingerprint of a file's size, times and inode.

    It includes the change time, since `rsync -a`, `cp -p` and `mv` keep the modification time.
    """
    try:
        status = path.stat()
    except OSError:
        return MISSING
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def is_alike(first: str, second: str) -> bool:
    """Whether two stamps agree in size and modification time, which every host sees alike."""
    return first.split(":")[:2] == second.split(":")[:2]


def unchanged(stamps: dict[str, str]) -> bool:
    return all(stamp(Path(path)) == before for path, before in stamps.items())


def sha256(paths: Iterable[Path]) -> str:
    """The hash of the files' concatenated contents."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def short_hash(*parts: object, digits: int = 8) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:digits]
