"""Write files atomically, so that a reader never sees a partly written one."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rebatch.errors import SurroundingsError, UsageError

_NOT_WRITABLE = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT}
_ABANDONED_SECONDS = 24 * 3600


@contextlib.contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which `move` can then rename to `destination`.

    It has the same file name, and lies in a hidden folder on the same file system.
    """
    if destination.is_dir():
        raise UsageError(f"{destination} is a folder. Give the name of the file to write.")
    prefix = f".{destination.name[:64]}.partial-"
    # Missing folders are made by `move`, so that a failure leaves nothing behind.
    nearest = next(folder for folder in destination.absolute().parents if folder.exists())
    try:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=nearest))
    except OSError as error:
        kind = UsageError if error.errno in _NOT_WRITABLE else SurroundingsError
        raise kind(
            f"Cannot write {destination}: {error.strerror}. Choose another destination."
        ) from error
    try:
        _remove_abandoned(nearest, prefix)
        yield folder / destination.name
    except OSError as error:
        raise SurroundingsError(f"Could not write {destination}: {error}.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove staging folders that killed processes left. Recent ones may still be in use."""
    for folder in parent.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(folder)


def would_destroy(destination: Path) -> bool:
    """Whether `move` would cost something that is there. A folder is never replaced."""
    if not os.path.lexists(destination) or destination.is_dir():
        return False
    return not destination.is_file() or destination.stat().st_size > 0


def move(staged: Path, destination: Path) -> None:
    """Rename a finished file into place, once its bytes are on the disk."""
    with staged.open("rb") as file:
        os.fsync(file.fileno())
    destination.parent.mkdir(parents=True, exist_ok=True)
    staged.replace(destination)


def write_text(destination: Path, text: str) -> None:
    with staging(destination) as staged:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        move(staged, destination)
