"""What the executor needs from a Snakemake job."""

from __future__ import annotations

import contextlib
import hashlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snakemake_interface_executor_plugins import utils

from snakemake_executor_plugin_pbs.request import Request

CAUSE = "Cause: "


def request_of(job: Any) -> Request:
    def amount(name: str, default: int) -> int:
        value = job.resources.get(name)
        return value if isinstance(value, int) and value > 0 else default

    return Request(
        threads=max(1, job.threads),
        mem_mb=amount("mem_mb", Request.mem_mb),
        minutes=amount("runtime", Request.minutes),
        gpus=amount("gpu", 0),
        queue=str(job.resources.get("pbs_queue") or "") or None,
        exclusive=str(job.resources.get("pbs_exclusive")).lower() in ("1", "true", "yes"),
    )


def fingerprint(job: Any) -> str:
    """Identify a job across runs by its rule, its outputs, and its inputs with their times."""
    inputs = [(str(p), Path(p).stat().st_mtime_ns) for p in job.input if Path(p).exists()]
    described = (job.name, sorted(map(str, (*job.output, *job.log))), sorted(inputs))
    return hashlib.sha256(ascii(described).encode()).hexdigest()


def log_has_cause(job: Any) -> bool:
    """Whether the job has already written why it failed to its log."""
    logs = [Path(path).read_text(errors="replace") for path in job.log if Path(path).is_file()]
    lines = "\n".join(logs).splitlines()
    return any(line.startswith((CAUSE, "Fatal Python error")) for line in lines)


def write_cause(job: Any, cause: str) -> None:
    for log in map(Path, job.log):
        with contextlib.suppress(OSError):  # Snakemake's own log has the cause as well
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                # A killed job may have left half a line.
                file.write(f"\n{CAUSE}{' '.join(cause.split())}\n")


@contextlib.contextmanager
def shell_quoting() -> Iterator[None]:
    """Make Snakemake quote a job's arguments safely for a shell, while the context is active.

    Snakemake quotes them with `repr`, which puts text that has an apostrophe in double quotes,
    where a shell expands `$(...)`. An executor can add arguments but cannot change how Snakemake's
    own are quoted, and the finished command cannot be split reliably, so this patches
    `format_cli_value`. A test fails if the patch stops working.
    """
    original = utils.format_cli_value

    def quoted(value: Any, quote: bool = False, base64_encode: bool = False) -> str:
        if isinstance(value, str) and quote and not base64_encode:
            return shlex.quote(str(value))
        return original(value, quote, base64_encode)

    utils.format_cli_value = quoted
    try:
        yield
    finally:
        utils.format_cli_value = original
