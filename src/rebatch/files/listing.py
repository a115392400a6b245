"""Tell the originals in a folder from rebatch's outputs. A name alone does not make an output."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from rebatch.errors import ModelError, escaped, quoted
from rebatch.files import layout, marks

NaturalKey = tuple[str | int, ...]


def natural(path: str | Path) -> NaturalKey:
    """A key for sorting, by which `step_2` comes before `step_10`."""
    parts = re.split(r"([0-9]+)", str(path))
    return tuple(int(part) if place % 2 else part for place, part in enumerate(parts))


def is_model(path: Path) -> bool:
    """Hidden files are left out: macOS writes a `._model.onnx` beside each file it copies."""
    return path.suffix.lower() == ".onnx" and not path.name.startswith(".") and not path.is_dir()


def is_earlier_output(path: Path) -> bool:
    return layout.source_stem(path) is not None and marks.is_marked(path)


def models_in(folder: Path) -> list[Path]:
    """The models of a checkpoint's folder, leaving out files that rebatch wrote there."""
    try:
        found = sorted(path for path in folder.iterdir() if is_model(path))
    except OSError as error:
        raise ModelError(
            f"Cannot list {folder}: {error.strerror}. Give a folder of .onnx files."
        ) from error
    originals = [path for path in found if not is_earlier_output(path)]
    if not originals:
        skipped = f", only earlier outputs ({quoted(path.name for path in found)})" if found else ""
        if not found and (others := sorted(path.name for path in folder.glob("*.ort"))):
            skipped = f", only files in onnxruntime's own ORT format ({quoted(others)})"
        raise ModelError(
            f"{folder} has no .onnx model{skipped}. Give a model file or a folder of them."
        )
    return originals


def doubtful(locations: Iterable[str]) -> dict[str, str]:
    """A warning for each model that is named like an output of another in the list.

    It may be somebody's own export, or an output that lost its metadata, so it is left out.
    """
    paths = {location: Path(location) for location in locations}
    names = {(path.parent, path.stem): path.name for path in paths.values()}
    return {
        location: escaped(
            f"{location} is left out, since it is named like an output of {original}. "
            "To convert it too, give its own path."
        )
        for location, path in paths.items()
        if (original := names.get((path.parent, layout.source_stem(path) or "")))
    }
