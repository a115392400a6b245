"""Make two benchmarks on one host wait for each other if a CPU serves both."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rebatch import host
from rebatch.progress import WAITING

_log = logging.getLogger("rebatch")


@contextlib.contextmanager
def own_cpus() -> Iterator[None]:
    """Wait until no other rebatch process is timing on any CPU that this one was granted.

    The lock is taken on each CPU's folder in sysfs, which all users see and nobody has to create.
    Jobs in separate cpusets therefore do not wait for each other.
    """
    folders = [folder for cpu in host.granted_cpus() if (folder := host.cpu_folder(cpu)).is_dir()]
    with contextlib.ExitStack() as stack:
        waited = False
        for folder in folders or [Path(tempfile.gettempdir())]:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not waited:
                    _log.warning(WAITING)
                waited = True
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        if waited:
            _log.info("The CPUs are free now.")
        yield
