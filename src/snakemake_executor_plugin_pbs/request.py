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
    """A name that is valid for both a job and its files. Older servers require a letter first."""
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
    gpu = _fill_template("pbs-gpu", site.gpu, gpus=request.gpus)
    text = _fill_template(
        "pbs-resources",
        site.resources,
        threads=request.threads,
        mem_mb=request.mem_mb,
        mem_gb=math.ceil(request.mem_mb / 1024),
        walltime=f"{request.minutes // 60:02}:{request.minutes % 60:02}:00",
        gpu=gpu if request.gpus else "",
    )
    return f"{text},{site.exclusive}" if request.exclusive and site.exclusive else text


def _fill_template(key: str, template: str, **values: object) -> str:
    try:
        return template.format(**values)
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        known = ", ".join(f"{{{name}}}" for name in values)
        raise WorkflowError(
            f"{key}: cannot fill in {template!r} ({error}). It may use {known}."
        ) from error


def qsub_arguments(site: ExecutorSettings, request: Request, name: str) -> list[str]:
    """The `qsub` command, which has to be run in the folder of the job's files.

    It names files without their folder, so that `-o` cannot mistake a colon in a path for
    `host:path`, and a site's wrapper script cannot pass a user's path to a shell.
    """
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
    exit_file: Path,
    cancel_file: Path,
) -> str:
    """A script that runs `command` and writes its exit status to `exit_file`.

    It exits at once if `cancel_file` exists. It traps no signal, so a job that PBS kills writes no
    exit status.
    """
    body = [
        f"cd {shlex.quote(str(workdir))} || exit",
        *(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
        *(f"{{ {line}\n}} || exit" for line in prologue),
        command,
    ]
    done, partial = shlex.quote(str(exit_file)), shlex.quote(f"{exit_file}.part")
    lines = [
        "#!/bin/bash",
        f"umask {umask:04o}",
        f"[ -e {shlex.quote(str(cancel_file))} ] && exit 1",
        "(",
        *body,
        ")",
        "status=$?",
        f"echo $status > {partial} && mv {partial} {done}",
        "exit $status",
    ]
    return "\n".join(lines) + "\n"
