import os

import pytest

from rebatch import host

V2, V1 = "0::/pbs/job", "3:cpu,cpuacct:/pbs/job\n2:memory:/other"
PERIOD = {"cpu,cpuacct/pbs/job/cpu.cfs_period_us": "100000"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores, of which CPUs n and n + 8 are the two hardware threads."""

    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def build(cpus, membership="", files=()):
        for cpu in range(16):
            siblings = f"{cpu % 8},{cpu % 8 + 8}"
            write(tmp_path / f"cpus/cpu{cpu}/topology/thread_siblings_list", siblings)
        for name, text in dict(files).items():
            write(tmp_path / "cgroup" / name, text)
        write(tmp_path / "membership", membership)
        monkeypatch.setattr(host, "_CPUS", tmp_path / "cpus")
        monkeypatch.setattr(host, "_CGROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)

    return build


@pytest.mark.parametrize(
    ("cpus", "requested", "expected"),
    [
        (range(16), None, 8),
        (range(16), 3, 3),
        ([5], 8, 1),
        ([0, 8], 8, 1),
        ([0, 1, 8], 8, 2),
        ([20, 21, 22], 8, 3),  # no topology files
    ],
)
def test_affinity_counts_physical_cores(machine, cpus, requested, expected):
    machine(cpus)
    assert host.usable_threads(requested) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {"pbs/job/cpu.max": "max 100000"}, 8),
        (V2, {"pbs/job/cpu.max": "250000 100000"}, 2),
        (V2, {"pbs/job/cpu.max": "50000 100000"}, 1),
        (V2, {"pbs/job/cpu.max": "600000 100000", "pbs/cpu.max": "300000 100000"}, 3),
        (V2, {"cpu.max": "400000 100000"}, 4),  # a container sees its own group as the root
        (V1, PERIOD | {"cpu,cpuacct/pbs/job/cpu.cfs_quota_us": "-1"}, 8),
        (V1, PERIOD | {"cpu,cpuacct/pbs/job/cpu.cfs_quota_us": "300000"}, 3),
    ],
)
def test_cgroup_quota(machine, membership, files, expected):
    machine(range(16), membership, files)
    assert host.usable_threads(64) == expected


@pytest.mark.parametrize(("physical", "logical", "expected"), [(4, 8, 4), (None, 6, 6), (0, 0, 1)])
def test_without_sched_getaffinity(machine, monkeypatch, physical, logical, expected):
    machine([])
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: physical)
    monkeypatch.setattr(os, "cpu_count", lambda: logical)
    assert host.usable_threads(64) == expected
    assert len(host.granted_cpus()) == max(1, logical)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, None), ({"PBS_JOBID": "1.head"}, "1.head"), ({"SLURM_JOB_ID": "2"}, "2")],
)
def test_job_id(monkeypatch, variables, expected):
    for name in ("PBS_JOBID", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert host.job_id() == expected
