"""What is sent to PBS: the arguments of `qsub`, and the job script."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_pbs.settings import ExecutorSettings


@dataclass(frozen=True)
class Request:
    threads: int = 1
    mem_mb: int = 1024
    minutes: int = 60
    gpus: int = 0
    queue: str | None = None
    exclusive: bool = False


def job_name(rule: str, token: str) -> str:
    """Older servers want a letter first. The name also starts the names of the job's files."""
    name = re.sub(r"[^A-Za-z0-9_+-]", "_", rule)
    return f"{'' if name[:1].isalpha() else 'j'}{name[:200]}-{token}"


def queue(site: ExecutorSettings, request: Request) -> str | None:
    return request.queue or (site.gpu_queue if request.gpus else None) or site.queue


def resource_list(site: ExecutorSettings, request: Request) -> str:
    if request.gpus and "{gpu}" not in site.resources:
        raise WorkflowError(
            f"A job needs a GPU, but pbs-resources {site.resources!r} has no {{gpu}}. "
            "Put it where the site expects GPUs."
        )
    gpu = _filled("pbs-gpu", site.gpu, gpus=request.gpus)
    text = _filled(
        "pbs-resources",
        site.resources,
        threads=request.threads,
        mem_mb=request.mem_mb,
        mem_gb=math.ceil(request.mem_mb / 1024),
        walltime=f"{request.minutes // 60:02}:{request.minutes % 60:02}:00",
        gpu=gpu if request.gpus else "",
    )
    return f"{text},{site.exclusive}" if request.exclusive and site.exclusive else text


def _filled(key: str, template: str, **values: object) -> str:
    try:
        return template.format(**values)
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        known = ", ".join(f"{{{name}}}" for name in values)
        raise WorkflowError(
            f"{key}: cannot fill in {template!r} ({error}). It may use {known}."
        ) from error


def qsub_arguments(site: ExecutorSettings, request: Request, name: str) -> list[str]:
    """To be run in the job's folder. With bare file names, `-o` cannot read a colon in a path as
    `host:path`, and a site's wrapper cannot hand a user's path to a shell."""
    arguments = ["qsub", "-N", name, "-j", "oe", "-o", f"{name}.out"]
    if site.project:
        arguments += [site.project_flag, site.project]
    if destination := queue(site, request):
        arguments += ["-q", destination]
    try:
        extra = shlex.split(site.extra or "")
    except ValueError as error:
        raise WorkflowError(f"pbs-extra: cannot split {site.extra!r}: {error}.") from error
    return [*arguments, "-l", resource_list(site, request), *extra, f"{name}.sh"]


def job_script(
    command: str,
    *,
    workdir: Path,
    umask: int,
    environment: Mapping[str, str],
    prologue: Sequence[str],
    marker: Path,
    void: Path,
) -> str:
    """The script has no trap, so a job that PBS kills leaves no marker."""
    steps = [
        f"cd {shlex.quote(str(workdir))} || exit",
        *(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
        *(f"{{ {line}\n}} || exit" for line in prologue),
        command,
    ]
    done, partial = shlex.quote(str(marker)), shlex.quote(f"{marker}.part")
    lines = [
        "#!/bin/bash",
        f"umask {umask:04o}",
        f"[ -e {shlex.quote(str(void))} ] && exit 1",
        "(",
        *steps,
        ")",
        "status=$?",
        f"echo $status > {partial} && mv {partial} {done}",
        "exit $status",
    ]
    return "\n".join(lines) + "\n"
