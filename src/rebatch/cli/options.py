"""Turn parsed command-line options into settings."""

from __future__ import annotations

import contextlib
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rebatch.errors import UsageError, require_utf8
from rebatch.pipeline import config
from rebatch.pipeline.config import Config
from rebatch.report.wording import tell
from rebatch.settings import JobSettings


def given_options(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those options in `names` that the user gave."""
    found = {
        name: value for name in names if (value := getattr(arguments, name, None)) not in (None, [])
    }
    if "providers" in found:
        found["providers"] = ",".join(found["providers"])
    return found


def parse_assignments(option: str, texts: list[str]) -> dict[str, str]:
    for text in texts:
        if not text.rpartition("=")[0]:
            raise UsageError(
                f"{option} {text!r} needs a name and a value. Write it as {option} NAME=VALUE."
            )
    return {name: value for name, _, value in (text.rpartition("=") for text in texts)}


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        tell(f"warning: {warning}")


def settings_for(arguments: Namespace, model: Path) -> JobSettings:
    return settings_for_each(arguments, [model])[0]


def settings_for_each(arguments: Namespace, models: Sequence[Path]) -> list[JobSettings]:
    """The settings for each of a command's models: those of `--config`, and then the options."""
    for name, value in vars(arguments).items():
        if name != "config":  # the only file that is neither run nor named in a result
            require_utf8(value.absolute() if isinstance(value, Path) else value)
    bases = [JobSettings()] * len(models)
    if arguments.config:
        given = Config.of(config.read(arguments.config))
        warn(given.unmatched(model.stem for model in models))
        bases = [given.for_model(model.stem) for model in models]
        if "threads" not in given.model_fields_set:  # the default is what a cluster job asks for
            bases = [base.part(JobSettings, threads=None) for base in bases]
    return [_overridden(base, arguments) for base in bases]


def _overridden(base: JobSettings, arguments: Namespace) -> JobSettings:
    changes = given_options(arguments, JobSettings.model_fields)
    for key, option in {"axes": "axis", "state": "state", "operators": "operator"}.items():
        assigned = parse_assignments(f"--{option}", getattr(arguments, option, []))
        changes[key] = getattr(base, key) | assigned
    measuring = given_options(arguments, ("seconds", "thread_sweep"))
    changes["benchmark"] = base.benchmark.model_dump() | measuring
    if batch := getattr(arguments, "batch", None):
        sizes = changes.get("batch_sizes") or ",".join(map(str, base.batch_sizes or ()))
        changes["batch_sizes"] = f"{sizes},{batch}"
    if given_options(arguments, ("tune", "tune_seconds", "no_shares")):  # each turns tuning on
        target = base.target.model_dump()
        given = {"batch": batch, "seconds": arguments.tune_seconds}
        target |= {key: value for key, value in given.items() if value}
        changes["tune"] = target | ({"shares": False} if arguments.no_shares else {})
    return base.part(JobSettings, **changes)


@contextlib.contextmanager
def failure_folder(arguments: Namespace) -> Iterator[Path]:
    """Yield the folder for the failing rows and rejected model of a mismatch.

    Without `--save-failure` it is a temporary folder, which is removed if it stays empty.
    """
    folder = arguments.save_failure or Path(tempfile.mkdtemp(prefix="rebatch-failure-"))
    try:
        yield folder
    finally:
        if not arguments.save_failure and not any(folder.iterdir()):
            folder.rmdir()
