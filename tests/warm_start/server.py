"""Start Snakemake and rebatch in the tests as forks of a process that has made their imports.

The imports take seconds, which is many times a tiny model's work. While `environment` is in force,
`sitecustomize.py` hands each such process over to the server, wherever it is started from.
"""

import atexit
import contextlib
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from rebatch.forking import _WITHOUT_THREADS

MODULES = (
    "rebatch.benchmark.search",
    "rebatch.cli.parser",
    "rebatch.cli.pipeline",
    "rebatch.pipeline.applying.jobs",
    "rebatch.pipeline.jobs",
    "rebatch.pipeline.session",
    "rebatch.pipeline.snakemake_internals",
    "rebatch.pipeline.stages",
    "rebatch.pipeline.watching",
    "rebatch.report.write",
    "matplotlib.backends.backend_svg",
    "smart_open",
)
_HIGH = 500  # above every file descriptor that a process of the tests inherits


@contextlib.contextmanager
def environment(modules=MODULES):
    """Yields the variables that make a process use a server with these modules.

    If another server's variables are in force, this one starts as a fork of it.
    """
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(address := f"{folder}/starts")
        listener.listen()
        with subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener.fileno()), *modules],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            env=os.environ | _WITHOUT_THREADS,
        ):
            listener.close()
            path = filter(None, [str(Path(__file__).parent), cold().get("PYTHONPATH")])
            yield {"PYTHONPATH": os.pathsep.join(path), "WARM_START_ADDRESS": address}


def cold():
    """The environment for a process that has to start as a user's does."""
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [folder for folder in path if folder != str(Path(__file__).parent)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(others)}


def serve(listener, modules):
    """Import at the first request, and end when the standard input does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the forks
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        if modules:
            load(modules)
            modules = ()
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    stand_in(connection)
                finally:
                    os._exit(1)


def load(modules):
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    from snakemake.cli import get_argument_parser

    from rebatch.report.page import as_html
    from rebatch.results import Summary

    get_argument_parser()  # imports the plugins
    as_html(Summary(created="", seed=0, deadline_ms=1, models=[]))  # compiles the templates
    gc.freeze()
    gc.enable()


def stand_in(connection):
    """Take on the caller's files, folder and environment, and run its command line."""
    files = socket.recv_fds(connection, 1, 64)[1]
    with connection.makefile("rb") as request:
        arguments, folder, variables, umask, numbers = marshal.load(request)
    caller, *moved = (
        fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _HIGH) for fd in (connection.fileno(), *files)
    )
    for fd in (connection.detach(), *files):
        os.close(fd)
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    if largest := os.environ.get("WARM_START_LARGEST_BATCH"):
        sys.modules["rebatch.benchmark.search"].LARGEST = int(largest)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # If the caller is killed, the kernel's SIGIO ends this process.
    fcntl.fcntl(caller, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(caller, fcntl.F_SETFL, os.O_ASYNC)
    os.write(caller, b"%d\n" % os.getpid())
    status = status_of(arguments)
    # What Python does at its exit, but for the slow freeing of every module.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os.write(caller, b"%d\n" % status)


def status_of(arguments):
    try:
        match arguments:
            case ["-m", module, *rest]:
                sys.argv = [module, *rest]
                sys.path.insert(0, str(Path.cwd()))
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case ["-P", "-c", code, *rest]:
                sys.argv = ["-c", *rest]
                exec(code, {})
            case ["-P", script, *rest]:
                sys.argv = [script, *rest]
                runpy.run_path(script, run_name="__main__")
    except SystemExit as error:
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
