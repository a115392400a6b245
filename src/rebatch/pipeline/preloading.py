"""Import onnx, onnxruntime and matplotlib once for all the jobs that run on this machine.

Those imports take longer than a small model's stages. So one process makes them, and forks for each
job that asks. A job is still a process of its own, which can crash without harm to the others, and
one that cannot use the preloader does its work itself. Jobs import this module first, so it imports
only the standard library.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

# Starts the line of a log that says why its job failed. The PBS plugin writes such lines too.
CAUSE = "Cause: "
_ADDRESS = "REBATCH_PRELOADER"
# A process that is forked must have no other threads, which these libraries would start.
_WITHOUT_THREADS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
_STREAMS = (1, 2)
_ACCEPTED = b"+"
_PACKAGE = Path(__file__).resolve().parent.parent


@contextlib.contextmanager
def serving(modules: Sequence[str]) -> Iterator[None]:
    """Keep a preloader for the processes that this one starts, unless they have one already."""
    with contextlib.ExitStack() as stack:
        # Elsewhere, the system's libraries do not survive a fork.
        if sys.platform == "linux" and _ADDRESS not in os.environ:
            with contextlib.suppress(OSError):  # such as a folder too deep for a socket
                _start(stack, modules)
        yield


def forget() -> None:
    """A scheduler's job must stay in its own processes, even if it runs on the submit host."""
    os.environ.pop(_ADDRESS, None)


def run_job(function: str, log: str, *arguments: str) -> int:
    """Call `module:function` in a fork, which is the preloader's if there is one.

    A job that dies cannot say why, so this process writes that into its log.
    """
    job = [function, log, *arguments]
    status = _ask(job)
    if status is None:
        status = _in_own_fork(job)
    if status < 0:
        hint = ", as happens when memory runs out" * (status == -signal.SIGKILL)
        _log_cause(log, f"It was killed by signal {-status}{hint}.")
    return int(status != 0)


def _in_own_fork(job: list[str]) -> int:
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            ours.close()
            _end_when_closed(theirs)
            os._exit(status_of(*job))
        finally:
            os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the fork gets Ctrl-C too, and tidies up
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def logged_cause(log: Path) -> str | None:
    """Why a job failed, as the job or its executor has written it into the job's log."""
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    causes = [
        line.removeprefix(CAUSE)
        for line in text.splitlines()
        if line.startswith((CAUSE, "Fatal Python error"))
    ]
    return causes[-1] if causes else None


def _log_cause(log: str, cause: str) -> None:
    with Path(log).open("a", encoding="utf-8", errors="backslashreplace") as file:
        print(f"\n{CAUSE}{' '.join(cause.split())}", file=file)


def _start(stack: contextlib.ExitStack, modules: Sequence[str]) -> None:
    # Only this user can enter the folder, and so reach the socket.
    address = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rebatch-")), "jobs"))
    code = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as m; m.serve()"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)  # jobs wait here until the imports are done
        preloader = subprocess.Popen(
            [sys.executable, "-P", "-c", code, _PACKAGE.parent, str(listener.fileno()), *modules],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # a job meets the same error again, and logs it
            env=os.environ | _WITHOUT_THREADS,
        )
    stack.enter_context(preloader)
    stack.callback(preloader.kill)
    os.environ[_ADDRESS] = address
    stack.callback(forget)


def _installation() -> list[str]:
    """What decides which libraries a process imports. A conda environment changes it."""
    paths = (os.environ.get(name, "") for name in ("PYTHONPATH", "LD_LIBRARY_PATH"))
    return [sys.prefix, str(_PACKAGE), *paths]


def _ask(job: list[str]) -> int | None:
    """The job's exit status, or None if no preloader took it."""
    request = [_installation(), str(Path.cwd()), dict(os.environ), job]
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.environ[_ADDRESS])
            socket.send_fds(connection, [b" "], _STREAMS)
            connection.sendall(json.dumps(request).encode() + b"\n")
            if connection.recv(1) != _ACCEPTED:
                return None
        except (KeyError, OSError):
            return None
        status = connection.recv(1)
    if not status:
        _log_cause(job[1], "It crashed or was killed, as happens when memory runs out.")
    return status[0] if status else 1


def serve() -> None:
    """The preloader. It ends when its standard input does, so it never outlives its parent."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    listener = socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    gc.disable()
    for name in sys.argv[3:]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        return  # a fork would lack the other threads, and could wait for them for ever
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the forks
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                _work(connection)


def _work(connection: socket.socket) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        streams = socket.recv_fds(connection, 1, len(_STREAMS))[1]
        with connection.makefile("rb") as reader:
            installation, folder, environment, job = json.loads(reader.readline())
        if installation == _installation():
            for given, own in zip(streams, _STREAMS, strict=True):
                os.dup2(given, own)
            os.chdir(folder)
            os.environ.update(environment)
            tempfile.tempdir = None  # Snakemake gives each job its TMPDIR
            _end_when_closed(connection)
            connection.sendall(_ACCEPTED)
            connection.sendall(bytes([status_of(*job)]))
    finally:
        os._exit(0)


def _end_when_closed(connection: socket.socket) -> None:
    """If the process that asked is killed, the kernel sends SIGIO, which ends this one too."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)


def status_of(function: str, log: str, *arguments: str) -> int:
    try:
        pkgutil.resolve_name(function)(*arguments)
    except SystemExit as error:
        _log_cause(log, str(error.code))
    except Exception as error:
        with Path(log).open("a", encoding="utf-8", errors="backslashreplace") as file:
            traceback.print_exc(file=file)
        _log_cause(log, f"{type(error).__name__}: {error}")
    else:
        return 0
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 1
