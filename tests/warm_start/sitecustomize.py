"""Have a fork of `server.py` do this process's work, if that is to run Snakemake or rebatch.

Python imports this module as it starts. The process stays, to pass on signals and the exit status.
"""

import os
import sys


def is_worth_a_fork(arguments):
    # A test that puts its own libraries first needs processes that have not imported the real ones.
    is_first = __file__ == f"{os.environ['PYTHONPATH'].split(os.pathsep)[0]}/sitecustomize.py"
    match arguments:
        case ["-m", "snakemake" | "rebatch", *_]:
            return is_first or "WARM_START_CONTROLLER" in os.environ  # only its jobs need them
        case _ if not is_first:
            return False
        case ["-P", "-c", _, _, _, first_module, *_]:
            return first_module.startswith("rebatch.pipeline")  # the preloader
        case ["-P", script, *_] if script.endswith("launch.py"):
            return "REBATCH_PRELOADER" not in os.environ
        case ["-P", script, *_]:
            return script.endswith("warm_start/server.py")  # a server with further modules
    return False


def hand_over(address):
    import marshal
    import signal
    import socket

    inherited = [fd for fd in map(int, os.listdir("/dev/fd")) if os.path.exists(f"/dev/fd/{fd}")]  # noqa: PTH110, PTH208
    state = (sys.orig_argv[1:], os.getcwd(), dict(os.environ), os.umask(0), inherited)  # noqa: PTH109
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b" "], inherited)
    connection.sendall(marshal.dumps(state))
    answers = connection.makefile()
    fork = int(answers.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(fork, number))
    if status := answers.readline():
        os._exit(int(status))
    os.kill(os.getpid(), signal.SIGKILL)


if is_worth_a_fork(sys.orig_argv[1:]):
    try:
        hand_over(os.environ["WARM_START_ADDRESS"])
    except Exception as error:  # Python would print it, and do the work a second time
        sys.exit(f"The warm start failed: {error!r}")
