"""`rebatch convert`."""

from __future__ import annotations

import itertools
import json
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from rebatch.api.convert import convert_verified, tensor_names
from rebatch.api.replacing import check_replaceable
from rebatch.api.tune import tune_verified
from rebatch.cli.options import failure_folder, settings_for_each, warn
from rebatch.errors import (
    ModelError,
    RebatchError,
    SurroundingsError,
    UsageError,
    escaped,
    require_known,
    require_utf8,
)
from rebatch.files import layout, listing, marks
from rebatch.report import activity, terminal
from rebatch.results import Conversion, Verification
from rebatch.settings import JobSettings


class _Job(NamedTuple):
    source: Path
    destination: Path
    settings: JobSettings


def convert(arguments: Namespace) -> int:
    jobs = _jobs(arguments)
    if not arguments.force:
        for job in jobs:
            check_replaceable(job.source, job.destination, marks.CONVERTED)
    checks: list[tuple[str, Verification]] = []
    errors: list[RebatchError] = []
    reports: list[dict[str, Any]] = []
    with failure_folder(arguments) as evidence:
        for source, destination, settings in jobs:
            try:
                require_utf8(source, ModelError)
                results = _convert_one(source, destination, settings, evidence)
            except (UsageError, SurroundingsError):
                raise
            except RebatchError as error:  # one bad model does not stop the folder's others
                errors.append(error)
                reports.append({"source": escaped(source), "written": None, "error": str(error)})
                continue
            check = results["verification"]
            if not arguments.json:
                terminal.say(str(source))
                terminal.show_conversion(results["conversion"])
                if settings.tune:
                    terminal.show_tuning(results["tuning"])
                terminal.show_verification(check)
                terminal.say(f"{'Wrote' if check.passed else 'Did not write'} {destination}")
            checks.append((f"{source.name}: " if len(jobs) > 1 else "", check))
            written = str(destination) if check.passed else None
            parts = {name: part.model_dump(mode="json") for name, part in results.items()}
            reports.append({"source": str(source), "written": written, **parts})
    passed = not errors and all(check.passed for _, check in checks)
    if arguments.json:
        print(json.dumps({"passed": passed, "models": reports}, indent=1))
    elif not errors or not all(check.passed for _, check in checks):
        terminal.say(terminal.verdict(checks))
    if errors:
        raise type(max(errors, key=lambda error: error.exit_status))("\n".join(map(str, errors)))
    return int(not passed)


def _jobs(arguments: Namespace) -> list[_Job]:
    folder = arguments.checkpoint
    if bool(folder) == bool(arguments.src):
        raise UsageError(
            "Give either a model, as in `rebatch convert SRC [DST]`, or --checkpoint DIR."
        )
    if folder is None and arguments.src.is_dir() and not arguments.dst:
        folder = arguments.src
    listed = listing.models_in(folder) if folder else [arguments.src]
    left_out = listing.doubtful(map(str, listed))
    warn(left_out.values())
    sources = [source for source in listed if str(source) not in left_out]
    jobs = [
        _Job(source, arguments.dst or source.with_name(layout.batched_name(source.stem)), settings)
        for source, settings in zip(sources, settings_for_each(arguments, sources), strict=True)
    ]
    if len({job.destination for job in jobs}) < len(jobs):
        raise UsageError(f"Two models in {folder} would get the same output name. Rename one.")
    if len(jobs) > 1 and arguments.axis:
        return _distribute_axes(jobs, [text.rpartition("=")[0] for text in arguments.axis])
    return jobs


def _distribute_axes(jobs: list[_Job], named: list[str]) -> list[_Job]:
    """Apply each `--axis` only to the models that have an input or output of that name."""
    names = [_names_if_readable(job.source) for job in jobs]
    require_known(named, itertools.chain(*names), "--axis", "inputs and outputs")
    distributed = []
    for job, own in zip(jobs, names, strict=True):
        axes = {k: axis for k, axis in job.settings.axes.items() if k in own or k not in named}
        distributed.append(job._replace(settings=job.settings.part(JobSettings, axes=axes)))
    return distributed


def _names_if_readable(source: Path) -> list[str]:
    try:
        return tensor_names(source)
    except ModelError:  # reported when its turn comes, so that it does not stop the others
        return []


def _convert_one(
    source: Path, destination: Path, settings: JobSettings, evidence: Path
) -> dict[str, Any]:
    """Convert one model, and return the results under the keys that `--json` prints."""
    with activity.progress(source.name) as update:
        if settings.tune:
            return dict(tune_verified(source, destination, settings, evidence, update))
        data = settings.external_data
        fields = dict(convert_verified(source, destination, settings, data, evidence, update))
    check = fields.pop("verification")
    return {"conversion": Conversion(**fields), "verification": check}
