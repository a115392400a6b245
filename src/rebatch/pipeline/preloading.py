"""Run a job as a process that can die without harm to the others, and log why it failed.

The jobs on this machine are forks of one server, the *preloader*. Each job imports this module
first, so it imports nothing that is slow.
"""

from __future__ import annotations

import contextlib
import os
import pkgutil
import signal
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from rebatch import forking
from rebatch.errors import SurroundingsError

# Starts the line of a log that says why its job failed. The PBS plugin writes such lines too.
CAUSE = "Cause: "
NO_CAUSE = "It was killed, or the run was stopped."  # for a log without such a line
_ADDRESS = "REBATCH_PRELOADER"


@contextlib.contextmanager
def serving(modules: Sequence[str]) -> Iterator[None]:
    """Keep a preloader for the processes that this one starts, unless they have one already."""
    with contextlib.ExitStack() as stack:
        if _ADDRESS not in os.environ:
            os.environ[_ADDRESS] = stack.enter_context(forking.serving(modules)).address
            stack.callback(forget)
        yield


def forget() -> None:
    """For jobs that must stay in a scheduler's processes, or that have their own environment."""
    os.environ.pop(_ADDRESS, None)


def run_job(function: str, log: str, *arguments: str) -> int:
    """Call `module:function` in a fork. One that dies cannot say why, so this process does."""
    try:
        job = (f"{__name__}:status_of", function, log, *arguments)
        status = forking.call(os.environ.get(_ADDRESS), *job)
    except SurroundingsError as error:
        return _failed(log, str(error))
    if status < 0:
        hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
        return _failed(log, f"It was killed by signal {-status}{hint}.")
    return status


def status_of(function: str, log: str, *arguments: str) -> int:
    try:
        pkgutil.resolve_name(function)(*arguments)
    except SystemExit as error:
        return _failed(log, str(error.code))
    except Exception as error:
        return _failed(log, f"{type(error).__name__}: {error}", traceback.format_exc())
    return 0


def _failed(log: str, cause: str, details: str = "") -> int:
    with Path(log).open("a", encoding="utf-8", errors="backslashreplace") as file:
        print(f"{details}\n{CAUSE}{' '.join(cause.split())}", file=file)
    return 1


def logged_cause(log: Path) -> str | None:
    """Why a job failed, as the job or its executor has written it into the job's log."""
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
    causes = [line.removeprefix(CAUSE) for line in lines if line.startswith(CAUSE)]
    return causes[-1] if causes else None
