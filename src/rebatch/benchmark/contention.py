"""Measure how much of a timing was lost to other work on the machine."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from rebatch import host

_THREADS = Path("/proc/self/task")
_TICK = 0.01  # the kernel reports a CPU's times in these steps


class Reading(NamedTuple):
    """The kernel's counters at one moment, in seconds. One that a system lacks stays at zero."""

    now: float
    queued: float = 0.0  # this process's threads were ready to run, and had no CPU
    own: float = 0.0  # this process ran
    busy: float = 0.0  # any process ran on the CPUs that this one was granted
    stolen: float = 0.0  # the hypervisor gave those CPUs to other virtual machines


def read() -> Reading:
    queued = 0.0
    for path in _THREADS.glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            queued += int(path.read_text().split()[1]) / 1e9
    granted = set(host.granted_cpus())
    cpus = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in granted]
    return Reading(
        now=time.perf_counter(),
        queued=queued,
        own=time.process_time(),
        busy=sum(times.user + times.nice + times.system for times in cpus),
        stolen=sum(getattr(times, "steal", 0.0) for times in cpus),
    )


def waiting_fraction(before: Reading, after: Reading) -> float:
    """The fraction of the time between two readings that this process spent waiting for a CPU."""
    spent = Reading(*(late - early for early, late in zip(before, after, strict=True)))
    # Threads also wait for each other, so no more counts than what other processes used.
    queued = max(0.0, min(spent.queued, spent.busy - spent.own - _TICK))
    stolen = max(0.0, spent.stolen - _TICK)
    return min(1.0, queued / max(spent.now, _TICK) + stolen / max(spent.busy + stolen, _TICK))
