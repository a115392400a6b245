"""Facts about the machine, and the CPUs and memory that this process is allowed to use."""

from __future__ import annotations

import os
import platform
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def _read(path: Path) -> str:
    """Return the text of a kernel file, or "" on a system that does not have it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def granted_cpus() -> list[int]:
    """Return the numbers of the logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_folder(cpu: int) -> Path:
    """Return the sysfs folder that describes a logical CPU."""
    return _CPUS / f"cpu{cpu}"


def physical_cores() -> int:
    """Count the physical cores that this process may run on.

    The hardware threads of one core count once, because they all use its arithmetic units.
    """
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return len(
        {_read(cpu_folder(cpu) / "topology/thread_siblings_list") or cpu for cpu in granted_cpus()}
    )


def core_cache_bytes() -> int:
    """Return the size of the smallest second-level cache of these CPUs, or a usual size."""
    texts = (_read(cpu_folder(cpu) / "cache/index2/size") for cpu in granted_cpus())
    sizes = [int(text[:-1]) << 10 for text in texts if re.fullmatch(r"[1-9][0-9]*K", text)]
    return min(sizes, default=1 << 20)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors. Any of them can set a limit."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (relative, *relative.parents))


def cpu_quota() -> int | None:
    """Return the CPU quota of cgroup v2 or v1, rounded down to whole CPUs, or None without one."""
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
    """Return the requested thread count, capped by the physical cores and the CPU quota."""
    if requested == 1:  # reading the limits takes as long as opening a small model
        return 1
    bounds = [physical_cores(), cpu_quota(), requested]
    return max(1, min(bound for bound in bounds if bound is not None))


def available_memory() -> int:
    """Return the bytes that this process can still allocate within its cgroups' limits."""
    free_bytes = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            free_bytes.append(int(limit) - psutil.Process().memory_info().rss)
    return max(0, min(free_bytes))


def name() -> str:
    return socket.gethostname()


def cpu_model() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def job_id() -> str | None:
    """Return the ID of the PBS or Slurm job that this process runs in, if any."""
    return os.environ.get("PBS_JOBID") or os.environ.get("SLURM_JOB_ID")
