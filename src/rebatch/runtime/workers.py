"""Threads that help their caller through a list of tasks, at a few microseconds for each."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue


class Workers:
    """`threads` counts the caller's. The others sleep between calls, and end with this object.

    A `ThreadPoolExecutor` would leave the caller idle, and its futures cost as much as a small
    model's step.
    """

    def __init__(self, threads: int) -> None:
        self._others = threads - 1
        self._process: int | None = None

    def run(self, task: Callable[[int], None], count: int) -> None:
        """Call `task` with each number below `count`, and wait until all calls have ended.

        After an error no further call is started, and the first error is raised.
        """
        if self._process != os.getpid():  # the child of a fork has none of its parent's threads
            self._start()
        job = _Job(task, count)
        try:
            for _ in range(min(self._others, count - 1)):
                self._jobs.put(job)
            job.work()
            job.wait()
        finally:
            job.abandon()

    def _start(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._process = os.getpid()
        weakref.finalize(self, self._jobs.put, None)
        for _ in range(self._others):
            threading.Thread(target=_serve, args=[self._jobs], name="rebatch", daemon=True).start()


class _Job:
    """A free thread takes the next task, so one that wakes late or runs slowly delays nobody."""

    def __init__(self, task: Callable[[int], None], count: int) -> None:
        self._count = count
        self._waiting = deque((task, number) for number in range(count))
        self._ended: SimpleQueue[None] = SimpleQueue()
        self._errors: list[BaseException] = []

    def work(self) -> None:
        with contextlib.suppress(IndexError):  # no task is left
            while True:
                self._run(*self._waiting.popleft())
                self._ended.put(None)

    def _run(self, task: Callable[[int], None], number: int) -> None:
        try:
            if not self._errors:
                task(number)
        except BaseException as error:  # `wait` raises it in the caller's thread
            self._errors.append(error)

    def wait(self) -> None:
        for _ in range(self._count):
            self._ended.get()
        if self._errors:
            raise self._errors[0]

    def abandon(self) -> None:
        self._waiting.clear()
        self._errors.clear()  # their tracebacks would keep the session alive in a cycle


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        job.work()
    jobs.put(None)  # for the next thread
