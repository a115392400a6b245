"""Save the rows of a failed trial, and read them back."""

from __future__ import annotations

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rebatch.errors import UsageError
from rebatch.files import atomic
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.recorded import read_arrays
from rebatch.verification.sweep import RowMismatch

FORMAT = 1
_KEPT_SETTINGS = {"axes", "rtol", "atol", "providers", "custom_op_libraries", "threads"}


@dataclass(frozen=True)
class Saved:
    purpose: str
    steps: list[list[Row]]
    compared: list[bool]
    state: dict[str, str]
    settings: dict[str, Any]
    one_row: bool = False


def save(pair: ModelPair, suspect: RowMismatch, path: Path) -> None:
    trial, names = suspect.trial, list(pair.interface.inputs)
    about = {
        "format": FORMAT,
        "purpose": trial.purpose,
        "inputs": {name: trial.steps[0][0][name].dtype.name for name in names},
        "state": trial.state,
        "steps": suspect.step + 1,
        "one_row": pair.one_row,
        "compared": [result is not None for result in trial.expected[0]],
        "settings": pair.settings.model_dump(
            mode="json", include=_KEPT_SETTINGS, exclude_defaults=True
        ),
    }
    arrays: dict[str, Any] = {"about": np.array(json.dumps(about))}
    for k, name in enumerate(names):
        steps = trial.steps[: 1 if name in trial.state.values() else suspect.step + 1]
        # A mask that has grown with a cache is cut back, and grows again in the replay.
        drawn: Any = (*map(slice, steps[0][0][name].shape), ...)
        values = [[row[name][drawn] for row in rows] for rows in steps]
        arrays[f"input_{k}"] = _storable(np.array(values))
    with atomic.staging(path) as staged:
        with staged.open("wb") as file:
            np.savez(file, **arrays)
        atomic.move(staged, path)


def _storable(array: Array) -> Array:
    """An .npz holds objects only by pickling, and does not know bfloat16."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def read(path: Path) -> Saved:
    arrays = read_arrays(path)
    try:
        about = json.loads(str(arrays["about"]))
        if about["format"] > FORMAT:
            raise UsageError(f"{path} was saved by a newer rebatch. Upgrade to replay it.")
        columns = {
            name: arrays[f"input_{k}"].astype(dtype)
            for k, (name, dtype) in enumerate(about["inputs"].items())
        }
        steps = [
            [
                {name: a[min(step, len(a) - 1), row, ...] for name, a in columns.items()}
                for row in range(len(about["compared"]))
            ]
            for step in range(about["steps"])
        ]
        return Saved(
            about["purpose"],
            steps,
            about["compared"],
            about["state"],
            about["settings"],
            about["one_row"],
        )
    except (KeyError, IndexError, TypeError, json.JSONDecodeError) as error:
        raise UsageError(
            f"{path} is not a failure that rebatch saved. Give recorded rows with --inputs."
        ) from error


def command(original: Path, batched: Path, rows: Path) -> str:
    return shlex.join(
        [
            "rebatch",
            "verify",
            *(str(p.absolute()) for p in (original, batched)),
            "--replay",
            str(rows.absolute()),
        ]
    )
