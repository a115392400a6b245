"""Call a function in a child process, because a mutant can abort the runtime or loop for ever."""

import gc
import multiprocessing
import resource
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_MAX_MEMORY = 6 << 30


class Died(Exception):
    """The child process crashed, raised an exception or ran out of time."""


def isolated(function: Callable[[], T], seconds: float) -> T:
    """The child is forked, so it starts at once and has all that this process has loaded."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sender.send(function())

    gc.collect()  # a session that the child freed would wait for threads that it does not have
    child = context.Process(target=work)
    child.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise Died(f"no answer in {seconds:g} s")
        return receiver.recv()
    except EOFError:
        child.join()
        raise Died(f"exit status {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
