"""What this process was given to run on."""

from __future__ import annotations

import os
import platform
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def granted_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_folder(cpu: int) -> Path:
    return _CPUS / f"cpu{cpu}"


def physical_cores() -> int:
    """The cores under the granted CPUs. Two hardware threads of one core share its arithmetic."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return len(
        {_read(cpu_folder(cpu) / "topology/thread_siblings_list") or cpu for cpu in granted_cpus()}
    )


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, since any of them can set a limit."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (relative, *relative.parents))


def cpu_quota() -> int | None:
    """Whole CPUs that the control groups allow, in the files of cgroup version 2 or 1."""
    quotas = []
    for folder in _cgroup_folders("cpu"):
        fields = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if all(field.isdigit() for field in fields):
            quotas.append(int(fields[0]) // int(fields[1]))
    return min(quotas, default=None)


def usable_threads(requested: int | None = None) -> int:
    bounds = [physical_cores(), cpu_quota(), requested]
    return max(1, min(bound for bound in bounds if bound is not None))


def available_memory() -> int:
    """Bytes that this process can still take, within its control groups' limits."""
    room = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            room.append(int(limit) - psutil.Process().memory_info().rss)
    return max(0, min(room))


def name() -> str:
    return socket.gethostname()


def cpu_model() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def job_id() -> str | None:
    return os.environ.get("PBS_JOBID") or os.environ.get("SLURM_JOB_ID")
