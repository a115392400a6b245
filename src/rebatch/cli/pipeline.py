"""`rebatch run` and `rebatch init`."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from rebatch.cli.options import given_options, warn
from rebatch.errors import UsageError
from rebatch.files import atomic
from rebatch.pipeline import config, preloading, tasks
from rebatch.pipeline.config import Config
from rebatch.pipeline.handover import Handover
from rebatch.pipeline.nodes import Site
from rebatch.pipeline.plan import PRELOADED, make_plan
from rebatch.pipeline.starting import snakemake_command, wait, workflow_folder
from rebatch.report.wording import tell

_INITIAL_FILES = ("config.yaml", "profiles/pbs/config.yaml", "profiles/slurm/config.yaml")
_ROUTINE = (
    "Using profile",
    "Using workflow",
    *(f"warning: {key}: " for key in Config.model_fields),
)


def run(arguments: Namespace) -> int:
    settings = _config(arguments)
    plan = make_plan(settings, Site())  # bad settings stop here, before anything is written
    if arguments.checkpoints and arguments.config is None and Path("config.yaml").exists():
        tell(
            "Note: ./config.yaml is not read when a checkpoint is given. "
            "To use its settings, add: --config config.yaml"
        )
    warn(() if arguments.verbose else plan.warnings)
    dry_run = arguments.dry_run or arguments.open_models
    command = snakemake_command("Snakefile", arguments.profile, arguments.cores)
    command += ["--dry-run"] if dry_run else []
    command += arguments.snakemake_options
    with contextlib.ExitStack() as stack:
        # Snakemake writes its state into its working directory, so it does not run in the user's.
        folder = plan.outdir / tasks.WORK / "snakemake"
        if dry_run:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rebatch-")))
        else:
            with atomic.staging(folder / "config.yaml"):
                folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(tasks.locked(folder / "lock", plan.outdir))
            if plan.suits_a_preloader and not (arguments.profile or arguments.snakemake_options):
                # It makes its imports while Snakemake starts.
                stack.enter_context(preloading.serving(PRELOADED))
        atomic.write_text(
            folder / "config.yaml", settings.model_dump_json(indent=1, exclude_unset=True)
        )
        return _run_snakemake(command, folder, arguments)


def _run_snakemake(command: list[str], folder: Path, arguments: Namespace) -> int:
    """Snakemake prints the progress and the table. Its stderr is shown if it gets to no table."""
    handover = Handover(folder)
    verbose = arguments.verbose or "--verbose" in arguments.snakemake_options
    environment = handover.begin(verbose)
    with contextlib.nullcontext() if verbose else handover.stderr.open("ab") as stderr:
        stdout = sys.stderr if arguments.json else None
        status = wait(
            subprocess.Popen(command, cwd=folder, env=environment, stdout=stdout, stderr=stderr)
        )
    for line in _worth_showing(handover.read_stderr()):
        if not handover.summary.exists() or line.startswith("warning: "):
            tell(line)
    for result in (handover.summary, handover.planned):
        if arguments.json and result.exists():
            print(result.read_text(encoding="utf-8"), end="")
    if status < 0:
        tell(f"rebatch: error: Snakemake was killed by signal {-status}. Run this again to go on.")
    return status if status >= 0 else 128 - status


def _worth_showing(stderr: str) -> list[str]:
    """Without the greetings, and without the pages of usage that precede a refused option."""
    if refusal := re.search(r"^usage: (?s:.*?)^\S.*?: error: ", stderr, re.MULTILINE):
        stderr = f"rebatch: error: Snakemake refuses its options: {stderr[refusal.end() :]}"
    return [line for line in stderr.splitlines() if line and not line.startswith(_ROUTINE)]


def _config(arguments: Namespace) -> Config:
    path = arguments.config
    if path is None and not arguments.checkpoints:
        path = Path("config.yaml")
        if not path.exists():
            raise UsageError(
                "Give a checkpoint, or a config with --config. `rebatch init DIR` writes one."
            )
    content = config.read(path) if path else {}
    return Config.of(content | given_options(arguments, Config.model_fields)).anchored()


def init(arguments: Namespace) -> int:
    targets = [arguments.folder / name for name in _INITIAL_FILES]
    if existing := [target for target in targets if os.path.lexists(target)]:
        raise UsageError(
            f"{existing[0]} exists already, and is not overwritten. Choose another folder."
        )
    for name, target in zip(_INITIAL_FILES, targets, strict=True):
        with atomic.staging(target) as staged:
            atomic.move(shutil.copyfile(workflow_folder() / name, staged), target)
        print(f"Wrote {target}")
    print("Edit these files, then run this in that folder: rebatch run --profile pbs")
    return 0
