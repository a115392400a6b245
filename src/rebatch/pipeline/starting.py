"""Start Snakemake on one of the shipped workflows, and wait for it."""

from __future__ import annotations

import contextlib
import math
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import rebatch
from rebatch.errors import UsageError, quoted

_ECHO_SECONDS = 2


def workflow_folder() -> Path:
    """The folder of the Snakefile: beside the installed package, or the root of a checkout."""
    packages = Path(rebatch.__file__).resolve().parent.parent
    checkout = packages.parent
    is_checkout = packages.name == "src" and (checkout / "Snakefile").exists()
    return checkout if is_checkout else packages / "rebatch_workflow"


def snakemake_command(snakefile: str, profile: str | Path | None, cores: object) -> list[str]:
    folder = workflow_folder()
    command = [sys.executable, "-m", "snakemake", "--snakefile", str(folder / snakefile)]
    command += ["--workflow-profile", str(folder / "profiles/default")]
    command += ["--profile", str(_profile(str(profile)))] if profile else []
    return command + (["--cores", str(cores)] if cores else [])


def _profile(name: str) -> Path:
    shipped = workflow_folder() / "profiles"
    for folder in (Path(name).expanduser(), Path("profiles", name), shipped / name):
        if (folder / "config.yaml").is_file():
            return folder.absolute()
    known = sorted({folder.name for folder in shipped.iterdir()} - {"default"})
    raise UsageError(
        f"--profile {name!r} is neither a folder with a config.yaml nor one of {quoted(known)}."
    )


def wait(
    snakemake: subprocess.Popen[bytes],
    meanwhile: Callable[[], None] = lambda: None,
) -> int:
    """Wait for Snakemake to exit, even after Ctrl-C, so that it can delete its cluster jobs."""
    try:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return snakemake.wait(0.5)
            meanwhile()
    except BaseException:
        snakemake.send_signal(signal.SIGINT)
        snakemake.wait()
        raise


def as_controller() -> None:
    """Called by a Snakefile in Snakemake's main process.

    That process gets Ctrl-C from the terminal and again from `wait`. A second interrupt would cost
    the report, so one that follows at once is ignored.
    """
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
