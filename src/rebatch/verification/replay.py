"""Save the rows of a failed trial, and read them back."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rebatch.errors import UsageError, quoted
from rebatch.files import atomic
from rebatch.runtime.arrays import Row, storable
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.recorded import read_arrays
from rebatch.signature.interface import Interface
from rebatch.verification.trials import Sample, Trial

FORMAT = 1
_KEPT_SETTINGS = {
    *("axes", "rtol", "atol", "max_error", "max_flips"),
    *("providers", "custom_op_libraries", "threads"),
}


class Limit(NamedTuple):
    """How far one output may lie from the original's in a batch, under a budget.

    That is an error or, if `least_scale` is None, the fraction of values that flip.
    """

    # A result near zero would make any difference look huge, so the scale has this floor.
    least_scale: float | None
    worst: float  # for any one row
    usual: float  # for most rows of a batch size


@dataclass(frozen=True)
class Saved:
    """The content of a file of failing rows, which is a NumPy archive without pickles.

    `input_<k>` is `[steps, batch, *row shape]`, and has only the first step of a state. `about` is
    JSON with the rest. A row that is not `compared` is there only as a neighbour of the others.
    """

    purpose: str
    steps: list[list[Row]]
    compared: list[bool]
    state: dict[str, str]
    settings: dict[str, Any]
    one_row: bool = False
    leeway: dict[str, Limit] | None = None  # only if a row depended on its batch under a budget

    def first_rows(self, interface: Interface) -> list[Row]:
        if list(self.steps[0][0]) != list(interface.inputs):
            raise UsageError(
                f"The saved rows have the inputs {quoted(self.steps[0][0])}, and so belong to "
                "another model."
            )
        return self.steps[0]

    def trial(self, first_step: Sequence[Sample]) -> Trial:
        results = [result for _, result in first_step]
        neighbours = frozenset(k for k, is_compared in enumerate(self.compared) if not is_compared)
        return Trial(self.purpose, self.steps, [results], self.state, neighbours)


def save(pair: ModelPair, trial: Trial, path: Path, leeway: dict[str, Limit] | None = None) -> None:
    names = list(pair.interface.inputs)
    metadata = {
        "format": FORMAT,
        "purpose": trial.purpose,
        "inputs": {name: trial.steps[0][0][name].dtype.name for name in names},
        "state": trial.state,
        "steps": len(trial.steps),
        "one_row": pair.one_row,
        "compared": [k not in trial.neighbours for k in range(trial.size)],
        "settings": pair.settings.model_dump(
            mode="json", include=_KEPT_SETTINGS, exclude_defaults=True
        ),
    }
    if leeway is not None:
        metadata["leeway"] = leeway
    arrays: dict[str, Any] = {"about": np.array(json.dumps(metadata))}
    for k, name in enumerate(names):
        steps = trial.steps[:1] if name in trial.state.values() else trial.steps
        arrays[f"input_{k}"] = storable(np.array([[row[name] for row in rows] for rows in steps]))
    with atomic.staging(path) as staged:
        with staged.open("wb") as file:
            np.savez(file, **arrays)
        atomic.move(staged, path)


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
            None if limits is None else {k: Limit(*v) for k, v in limits.items()},
        )
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"{path} is not a failure that rebatch saved. Give recorded rows with --inputs."
        ) from error


def command(original: Path, batched: Path, rows: Path) -> str:
    """The shell command that replays the saved rows."""
    files = [str(path.absolute()) for path in (original, batched)]
    return shlex.join(["rebatch", "verify", *files, "--replay", str(rows.absolute())])
