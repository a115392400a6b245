"""Run `qsub`, `qstat` and `qdel`. No other module of the plugin starts a process."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from pathlib import Path

from snakemake_executor_plugin_pbs.replies import TIMED_OUT, Reply


def run(arguments: Sequence[str], timeout: float, cwd: Path | None = None) -> Reply:
    try:
        done = subprocess.run(
            arguments,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            # Otherwise Ctrl-C could end a qsub before it has printed the job's id.
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return Reply(TIMED_OUT, stderr=f"{arguments[0]} gave no answer in {timeout:g} s")
    except OSError as error:
        return Reply(127, stderr=f"cannot run {arguments[0]}: {error.strerror}")
    return Reply(done.returncode, done.stdout, done.stderr)
