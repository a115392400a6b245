"""The names of the files that rebatch writes for one model."""

from __future__ import annotations

import glob
import re
import shutil
from pathlib import Path

from rebatch.errors import ModelError, quoted

BATCH_SUFFIX = "_batch"
_HASH_DIGITS = 12


def batched_name(stem: str) -> str:
    return f"{stem}{BATCH_SUFFIX}.onnx"


def optimized_path(source: Path) -> Path:
    return source.with_name(f"{source.stem}.optimized.onnx")


def tied_path(portable: Path, provider: str) -> Path:
    """The path of the graph that is optimised for one provider, beside the portable model."""
    return portable.with_name(f"{portable.stem}.{provider.partition(':')[0]}.onnx")


def output_names(source: Path) -> set[str]:
    """The names that the commands give to the outputs of `source` by default."""
    portable = [source.with_name(batched_name(source.stem)), optimized_path(source)]
    tied = [tied_path(path, provider) for path in portable for provider in ("cpu", "cuda")]
    return {path.name for path in (*portable, *tied)}


def data_name(model: Path, digest: str) -> str:
    return f"{model.name}.{digest[:_HASH_DIGITS]}.data"


def data_entries(model: Path) -> list[Path]:
    """The external data files, or folders of them, written for a model of this name."""
    return sorted(model.parent.glob(f"{glob.escape(model.name)}.{'[0-9a-f]' * _HASH_DIGITS}.data"))


def remove_entry(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)


def remove_model(model: Path) -> None:
    for entry in [model, *data_entries(model)]:
        remove_entry(entry)


def is_model(path: Path) -> bool:
    """Hidden files are left out: macOS writes a `._model.onnx` beside each file it copies."""
    return path.suffix.lower() == ".onnx" and not path.name.startswith(".") and not path.is_dir()


def is_earlier_output(path: Path) -> bool:
    return re.search(rf"({BATCH_SUFFIX}|\.optimized)(\.(cpu|cuda))?$", path.stem) is not None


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


def written_files(model: Path) -> list[Path]:
    """A model that rebatch wrote, and its data files."""
    entries = (
        sorted(entry.iterdir()) if entry.is_dir() else [entry] for entry in data_entries(model)
    )
    return [model, *(file for files in entries for file in files)]
