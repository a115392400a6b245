"""Call a function in a process of its own, without importing its libraries each time.

Importing onnx takes longer than a small model's work. So a server makes the imports once, and forks
for each call. Any process can ask it, so this module imports only the standard library, and leaves
out what only the server needs until it is used.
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
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from rebatch.errors import SurroundingsError

# A process that forks must have no other threads, which these libraries would start.
_WITHOUT_THREADS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
_STREAMS = (1, 2)


class Server(NamedTuple):
    address: str
    pid: int


@contextlib.contextmanager
def serving(modules: Sequence[str]) -> Iterator[Server]:
    import subprocess
    import tempfile

    # It must import this very copy of rebatch, which may not be installed where it runs.
    code = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as m; m.serve()"
    command = [sys.executable, "-P", "-c", code, str(Path(__file__).parent.parent)]
    # Only this user can enter the folder. A job's TMPDIR may be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="rebatch-", dir="/tmp") as folder:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/calls")
            listener.listen(socket.SOMAXCONN)  # callers wait here until the imports are done
            server = subprocess.Popen(
                [*command, str(listener.fileno()), *modules],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | _WITHOUT_THREADS,
            )
        with server:
            try:
                yield Server(address, server.pid)
            finally:
                server.kill()


def call(address: str | None, function: str, *arguments: str) -> int:
    """Call `module:function` in a fork of the server, or without one in a fork of this process.

    The fork has this process's folder, environment and output, and ends if this process does.
    Returns what the function does, which is an exit status, or minus the signal that killed it.
    """
    if address is None:
        ours, theirs = socket.socketpair()
        return _supervised(theirs, function, arguments, unused=ours)
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError, ValueError):
        connection.connect(address)
        socket.send_fds(connection, [b" "], _STREAMS)
        request = [str(Path.cwd()), dict(os.environ), function, arguments]
        connection.sendall(json.dumps(request).encode() + b"\n")
        return int(connection.recv(8))
    raise SurroundingsError("The process that starts the jobs was killed.")


def serve() -> None:
    """The server. It ends when its standard input does, so it never outlives its parent."""
    import shutil

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    listener = socket.socket(fileno=int(sys.argv[2]))
    listener.set_inheritable(False)
    gc.disable()
    with contextlib.suppress(Exception):  # each call meets the error again, and reports it
        for name in sys.argv[3:]:
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the forks
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                _answer(connection)
    shutil.rmtree(Path(listener.getsockname()).parent)  # a parent that was killed leaves it


def _answer(connection: socket.socket) -> NoReturn:
    import tempfile

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        streams = socket.recv_fds(connection, 1, len(_STREAMS))[1]
        with connection.makefile("rb") as reader:
            folder, environment, function, arguments = json.loads(reader.readline())
        for given, own in zip(streams, _STREAMS, strict=True):
            os.dup2(given, own)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None  # the caller may have its own TMPDIR
        connection.sendall(b"%d" % _supervised(connection, function, arguments))
    finally:
        os._exit(0)


def _supervised(
    lifeline: socket.socket,
    function: str,
    arguments: Sequence[str],
    unused: socket.socket | None = None,
) -> int:
    """Fork, and wait. When the far end of `lifeline` closes, the kernel's SIGIO ends the fork."""
    if (fork := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGIO, signal.SIG_DFL)
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
            if unused:
                unused.close()
            status = pkgutil.resolve_name(function)(*arguments)
        except Exception:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the fork gets Ctrl-C too
    return os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
