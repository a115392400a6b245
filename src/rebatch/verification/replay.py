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
from rebatch.verification.leeway import Leeway, Limit
from rebatch.verification.mismatch import RowMismatch

FORMAT = 1
_KEPT_SETTINGS = {
    *("axes", "rtol", "atol", "max_error", "max_flips"),
    *("providers", "custom_op_libraries", "threads"),
}


@dataclass(frozen=True)
class Saved:
    """The content of a file of failing rows, whose format docs/verification.md describes."""

    purpose: str
    steps: list[list[Row]]
    compared: list[bool]
    state: dict[str, str]
    settings: dict[str, Any]
    one_row: bool = False
    leeway: Leeway | None = None  # only if the second verdict under a budget failed


def save(pair: ModelPair, mismatch: RowMismatch, path: Path, leeway: Leeway | None = None) -> None:
    trial, names = mismatch.trial, list(pair.interface.inputs)
    metadata = {
        "format": FORMAT,
        "purpose": trial.purpose,
        "inputs": {name: trial.steps[0][0][name].dtype.name for name in names},
        "state": trial.state,
        "steps": mismatch.step + 1,
        "one_row": pair.one_row,
        "compared": [result is not None for result in trial.expected[0]],
        "settings": pair.settings.model_dump(
            mode="json", include=_KEPT_SETTINGS, exclude_defaults=True
        ),
    }
    if leeway is not None:
        metadata["leeway"] = leeway.limits
    arrays: dict[str, Any] = {"about": np.array(json.dumps(metadata))}
    for k, name in enumerate(names):
        steps = trial.steps[: 1 if name in trial.state.values() else mismatch.step + 1]
        # A mask that grew with a cache is cut to its first shape. The replay grows it again.
        first_shape: Any = (*map(slice, steps[0][0][name].shape), ...)
        values = [[row[name][first_shape] for row in rows] for rows in steps]
        arrays[f"input_{k}"] = _storable(np.array(values))
    with atomic.staging(path) as staged:
        with staged.open("wb") as file:
            np.savez(file, **arrays)
        atomic.move(staged, path)


def _storable(array: Array) -> Array:
    """Convert what an .npz cannot hold without pickling: objects, bfloat16 and float8."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def read(path: Path) -> Saved:
    arrays = read_arrays(path)
    try:
        metadata = json.loads(str(arrays["about"]))
        if metadata["format"] > FORMAT:
            raise UsageError(f"{path} was saved by a newer rebatch. Upgrade to replay it.")
        columns = {
            name: arrays[f"input_{k}"].astype(dtype)
            for k, (name, dtype) in enumerate(metadata["inputs"].items())
        }
        steps = [
            [
                {name: a[min(step, len(a) - 1), row, ...] for name, a in columns.items()}
                for row in range(len(metadata["compared"]))
            ]
            for step in range(metadata["steps"])
        ]
        if not (columns and steps and steps[0]):
            raise ValueError("no rows")
        state = {str(output): name for output, name in metadata["state"].items()}
        if not set(state.values()) <= set(columns):
            raise ValueError("a state is not an input")
        limits = metadata.get("leeway")
        return Saved(
            metadata["purpose"],
            steps,
            metadata["compared"],
            state,
            dict(metadata["settings"]),
            metadata["one_row"],
            None if limits is None else Leeway({k: Limit(*v) for k, v in limits.items()}),
        )
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"{path} is not a failure that rebatch saved. Give recorded rows with --inputs."
        ) from error


def command(original: Path, batched: Path, rows: Path) -> str:
    """The shell command that replays the saved rows."""
    return shlex.join(
        [
            "rebatch",
            "verify",
            *(str(p.absolute()) for p in (original, batched)),
            "--replay",
            str(rows.absolute()),
        ]
    )
