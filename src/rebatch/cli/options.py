"""From parsed options to settings."""

from __future__ import annotations

import contextlib
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rebatch.errors import UsageError
from rebatch.pipeline import config
from rebatch.pipeline.config import Config
from rebatch.settings import JobSettings


def given(arguments: Namespace, names: Any) -> dict[str, Any]:
    """The options that were given and have a setting of the same name."""
    found = {
        name: value for name in names if (value := getattr(arguments, name, None)) not in (None, [])
    }
    if "providers" in found:
        found["providers"] = ",".join(found["providers"])
    return found


def _pairs(option: str, texts: list[str]) -> dict[str, str]:
    for text in texts:
        if not text.rpartition("=")[0]:
            raise UsageError(
                f"{option} {text!r} has no name and value. Write it as {option} NAME=VALUE."
            )
    return {name: value for name, _, value in (text.rpartition("=") for text in texts)}


def settings_for(arguments: Namespace, model: Path) -> JobSettings:
    """An option overrides the config, if one was given."""
    base = (
        Config.of(config.read(arguments.config)).for_model(model.stem)
        if arguments.config
        else JobSettings()
    )
    changes = given(arguments, JobSettings.model_fields)
    changes["axes"] = base.axes | _pairs("--axis", arguments.axis)
    changes["state"] = base.state | _pairs("--state", getattr(arguments, "state", []))
    changes["benchmark"] = base.benchmark.model_dump() | given(
        arguments, ("seconds", "thread_sweep")
    )
    if batch := getattr(arguments, "batch", None):
        changes["batch_sizes"] = f"{changes.get('batch_sizes', '')},{batch}"
    if getattr(arguments, "tune", None) or getattr(arguments, "tune_seconds", None):
        target = {"batch": batch, "seconds": arguments.tune_seconds}
        changes["tune"] = (base.tune.model_dump() if base.tune else {}) | {
            k: v for k, v in target.items() if v
        }
    return base.part(JobSettings, **changes)


@contextlib.contextmanager
def failure_folder(arguments: Namespace) -> Iterator[Path]:
    """Where the evidence of a mismatch is kept. A temporary one stays only if it was used."""
    folder = arguments.save_failure or Path(tempfile.mkdtemp(prefix="rebatch-failure-"))
    try:
        yield folder
    finally:
        if not arguments.save_failure and not any(folder.iterdir()):
            folder.rmdir()
