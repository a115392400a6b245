"""The names of the files that rebatch writes for one model."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from rebatch import providers
from rebatch.files import stamps

BATCH_SUFFIX = "_batch"
_HASH_DIGITS = 12


def batched_name(stem: str) -> str:
    return f"{stem}{BATCH_SUFFIX}.onnx"


def optimized_path(source: Path) -> Path:
    return source.with_name(f"{source.stem}.optimized.onnx")


def tied_path(portable: Path, provider: str) -> Path:
    """The path of the graph that is optimised for one provider, beside the portable model."""
    return portable.with_name(f"{portable.stem}.{provider.partition(':')[0]}.onnx")


def source_stem(path: Path) -> str | None:
    """The stem of the model whose output would have this name by default, if there is one."""
    tied = "|".join(providers.in_onnxruntime())
    parts = re.fullmatch(rf"(.+)({BATCH_SUFFIX}|\.optimized)(\.({tied}))?", path.stem, re.DOTALL)
    return parts[1] if parts else None


def data_name(model: Path, digest: str) -> str:
    return f"{model.name}.{digest[:_HASH_DIGITS]}.data"


def data_files(model: Path) -> list[Path]:
    """The data files that rebatch wrote for this model: those of its names that the model uses.

    A file that only has such a name may belong to an earlier model, which was renamed to keep it.
    """
    entries = model.parent.glob(f"{glob.escape(model.name)}.{'[0-9a-f]' * _HASH_DIGITS}.data")
    files = [file for entry in entries for file in (entry.iterdir() if entry.is_dir() else [entry])]
    if not files or not model.is_file():
        return []
    location = re.escape(os.fsencode(model.name)) + rb"\.[0-9a-f]+\.data(?:/[\w.-]+\.bin)?"
    used = {model.parent / os.fsdecode(name) for name in re.findall(location, model.read_bytes())}
    return sorted(used.intersection(files))


def written_files(model: Path) -> list[Path]:
    """A model that rebatch wrote, and its data files."""
    return [model, *data_files(model)]


def digest(model: Path) -> str | None:
    """The hash of the `written_files`, or None if they cannot be read."""
    with contextlib.suppress(OSError):
        return stamps.sha256(written_files(model))
    return None


def remove_files(model: Path, files: Iterable[Path]) -> None:
    """Remove some of a model's files, and a folder of its data if that leaves it empty."""
    folders = set()
    for file in files:
        file.unlink(missing_ok=True)
        folders.add(file.parent)
    for folder in folders - {model.parent}:
        with contextlib.suppress(OSError):
            folder.rmdir()


def remove_model(model: Path) -> None:
    remove_files(model, written_files(model))
