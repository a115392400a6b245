"""Put a written model in its place. This needs no onnx, which is slow to import."""

from __future__ import annotations

import shutil
from pathlib import Path

from rebatch.files import atomic
from rebatch.files.layout import data_entries, remove_entry, written_files


def install(staged: Path, destination: Path) -> None:
    """Replace `destination` with a model that `save.write` made, and remove the old data files."""
    entries = data_entries(staged)
    for file in written_files(staged)[1:]:
        atomic.move(file, destination.parent / file.relative_to(staged.parent))
    atomic.move(staged, destination)
    for earlier in data_entries(destination):
        if earlier.name not in {entry.name for entry in entries}:
            remove_entry(earlier)


def copy(source: Path, destination: Path) -> None:
    """Copy a model that `save.write` made, with its data. Both paths need the same file name."""
    with atomic.staging(destination) as staged:
        for entry in [*data_entries(source), source]:
            (shutil.copytree if entry.is_dir() else shutil.copyfile)(
                entry, staged.parent / entry.name
            )
        install(staged, destination)
