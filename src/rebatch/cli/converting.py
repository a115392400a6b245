"""`rebatch convert`."""

from __future__ import annotations

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from rebatch.cli.evidence import keep_evidence
from rebatch.cli.options import failure_folder, settings_for
from rebatch.conversion import batch_model
from rebatch.errors import RebatchError, SurroundingsError, UsageError, require_known
from rebatch.files import atomic, layout, save
from rebatch.files.load import load
from rebatch.pipeline.config import JobSettings
from rebatch.report import terminal
from rebatch.results import Verification
from rebatch.runtime.session import check_available
from rebatch.signature.interface import Ports
from rebatch.tuning.tuner import write_fastest
from rebatch.verification import verifier


def convert(arguments: Namespace) -> int:
    jobs = _jobs(arguments)
    checks: list[tuple[str, Verification]] = []
    errors: list[RebatchError] = []
    reports: list[dict[str, Any]] = []
    with failure_folder(arguments) as evidence:
        for source, destination, settings in jobs:
            try:
                made = _convert_one(source, destination, settings, evidence, quiet=arguments.json)
            except (UsageError, SurroundingsError):
                raise
            except RebatchError as error:  # one bad model does not stop the folder's others
                errors.append(error)
                reports.append({"source": str(source), "written": None, "error": str(error)})
                continue
            checks.append((f"{source.name}: " if len(jobs) > 1 else "", made["verification"]))
            written = str(destination) if made["verification"].passed else None
            parts = {name: part.model_dump(mode="json") for name, part in made.items()}
            reports.append({"source": str(source), "written": written, **parts})
    passed = not errors and all(check.passed for _, check in checks)
    if arguments.json:
        print(json.dumps({"passed": passed, "models": reports}, indent=1))
    elif not errors or not all(check.passed for _, check in checks):
        terminal.say(terminal.verdict(checks))
    if errors:
        raise type(max(errors, key=lambda error: error.exit_status))("\n".join(map(str, errors)))
    return int(not passed)


def _jobs(arguments: Namespace) -> list[tuple[Path, Path, JobSettings]]:
    folder = arguments.checkpoint
    if bool(folder) == bool(arguments.src):
        raise UsageError(
            "Give either a model, as in `rebatch convert SRC [DST]`, or --checkpoint DIR."
        )
    if folder is None and arguments.src.is_dir() and not arguments.dst:
        folder = arguments.src
    sources = layout.models_in(folder) if folder else [arguments.src]
    jobs = [
        (
            source,
            arguments.dst or source.with_name(layout.batched_name(source.stem)),
            settings_for(arguments, source),
        )
        for source in sources
    ]
    if len({destination for _, destination, _ in jobs}) < len(jobs):
        raise UsageError(f"Two models in {folder} differ only in their suffix. Rename one.")
    if len(jobs) > 1 and arguments.axis:
        return _with_own_axes(jobs, [text.rpartition("=")[0] for text in arguments.axis])
    return jobs


def _with_own_axes(
    jobs: list[tuple[Path, Path, JobSettings]], named: list[str]
) -> list[tuple[Path, Path, JobSettings]]:
    """In a folder, an `--axis` applies to the models that have its name."""
    ports = [Ports.of(load(source).model) for source, _, _ in jobs]
    names = [[*port.inputs, *port.outputs] for port in ports]
    require_known(named, (name for own in names for name in own), "--axis", "inputs and outputs")
    return [
        (
            source,
            destination,
            settings.part(
                JobSettings,
                axes={k: v for k, v in settings.axes.items() if k in own or k not in named},
            ),
        )
        for (source, destination, settings), own in zip(jobs, names, strict=True)
    ]


def _convert_one(
    source: Path, destination: Path, settings: JobSettings, evidence: Path, quiet: bool
) -> dict[str, Any]:
    check_available(settings)
    loaded = load(source)
    save.check_destination(destination, [source, *loaded.data_files])
    made: dict[str, Any] = {}
    with atomic.staging(destination) as staged, terminal.progress(source.name) as update:
        rows = evidence / f"{source.stem}_failing_rows.npz"
        if settings.tune:
            del loaded
            made = dict(write_fastest(source, staged, settings, rows, update))
        else:
            update("converting")
            model, made["conversion"] = batch_model(loaded, settings)
            save.write(model, staged, settings.external_data)
            del model, loaded
            update("verifying")
            made["verification"] = verifier.run(source, staged, settings, rows)
        keep_evidence(source, staged, made["verification"])
        if made["verification"].passed:
            save.install(staged, destination)
    if not quiet:
        terminal.say(str(source))
        terminal.show_conversion(made["conversion"])
        if settings.tune:
            terminal.show_tuning(made["tuning"])
        terminal.show_verification(made["verification"])
        terminal.say(
            f"Wrote {destination}"
            if made["verification"].passed
            else f"Did not write {destination}"
        )
    return made
