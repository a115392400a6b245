"""Put a written model in its place. This needs no onnx, which is slow to import."""

from __future__ import annotations

import shutil
from pathlib import Path

from rebatch.files import atomic
from rebatch.files.layout import data_files, remove_files, written_files


def install(staged: Path, destination: Path) -> None:
    """Replace `destination` with a model that `save.write` made, and remove the old data files."""
    earlier = set(data_files(destination))
    for file in data_files(staged):
        atomic.move(file, target := destination.parent / file.relative_to(staged.parent))
        earlier.discard(target)
    atomic.move(staged, destination)
    remove_files(destination, earlier)


def copy(source: Path, destination: Path) -> None:
    """Copy a model that `save.write` made, with its data. Both paths need the same file name."""
    with atomic.staging(destination) as staged:
        for file in written_files(source):
            target = staged.parent / file.relative_to(source.parent)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
        install(staged, destination)
