"""The names of the files that rebatch writes for one model."""

from __future__ import annotations

import glob
import shutil
from pathlib import Path
from typing import Literal, get_args

DataMode = Literal["auto", "single", "per-tensor"]
DATA_MODES: tuple[DataMode, ...] = get_args(DataMode)
BATCH_SUFFIX = "_batch"
_DIGITS = 12


def batched_name(stem: str) -> str:
    return f"{stem}{BATCH_SUFFIX}.onnx"


def data_name(model: Path, digest: str) -> str:
    return f"{model.name}.{digest[:_DIGITS]}.data"


def data_entries(model: Path) -> list[Path]:
    """The data files, or folders of them, that were written for a model of this name."""
    return sorted(model.parent.glob(f"{glob.escape(model.name)}.{'[0-9a-f]' * _DIGITS}.data"))


def remove_entry(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)


def remove_model(model: Path) -> None:
    for entry in [model, *data_entries(model)]:
        remove_entry(entry)
