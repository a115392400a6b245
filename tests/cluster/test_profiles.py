"""The pipeline through a real scheduler, with each shipped profile."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from executor_plugin.server import AWKWARD, PATIENCE, ROOT, wait_for
from executor_plugin.tiny import write_project
from support import run_model

# Slurm gives % and backslashes a meaning in a job's output path, which starts with the folder's.
FOLDERS = {"pbs": AWKWARD.replace("\\n", "").replace("%", ""), "slurm": "plain"}
# Shorter waits, and no sacct, since this Slurm has no accounting.
OVERRIDES = {
    "pbs": ["--pbs-poll-seconds=1"],
    "slurm": [
        "--slurm-status-command=squeue",
        "--slurm-no-account",
        "--slurm-init-seconds-before-status-checks=2",
        "--seconds-between-status-checks=1",
        "--slurm-keep-successful-logs",
    ],
}
THREADS = min(2, os.cpu_count())  # the default of 8 may not fit this node


@pytest.mark.parametrize("profile", OVERRIDES)
def test_pipeline(tmp_path, profile):
    (work := tmp_path / FOLDERS[profile]).mkdir()
    write_project(work, threads=THREADS)
    jobs = _passed_jobs(work, profile)
    assert jobs["convert"]["cpus_granted"] == _threads_per_core()
    assert jobs["convert"]["threads"] == 1
    assert jobs["benchmark"]["cpus_granted"] >= THREADS
    assert not list(tmp_path.rglob("hit"))


def test_a_job_granted_one_core_uses_one_thread_whatever_the_config_asks(tmp_path):
    write_project(tmp_path, threads=8)
    torque = "--pbs-resources=nodes=1:ppn=1,mem={mem_gb}gb,walltime={walltime}"
    jobs = _passed_jobs(tmp_path, "pbs", torque).values()
    assert {(job["cpus_granted"], job["threads"]) for job in jobs} == {(_threads_per_core(), 1)}


@pytest.mark.parametrize("profile", OVERRIDES)
def test_a_data_set_is_scored_although_a_job_is_killed(tmp_path, profile):
    (work := tmp_path / FOLDERS[profile]).mkdir()
    write_project(work)
    np.save(work / "rows.npy", rows := np.random.default_rng(0).normal(size=(90, 4)).astype("f"))
    command = [sys.executable, "-m", "rebatch", "apply", "tiny.onnx", "rows.npy", "out"]
    command += ["--shard-rows=45", "--threads=1", "--profile", profile]
    command += ["--", *OVERRIDES[profile], "--latency-wait=2"]

    def running_shards():
        """The first job ends before any shard's starts."""
        if not list(work.glob("out/_rebatch/*/prepared.done")):
            return []
        listed = subprocess.check_output(["squeue", "--noheader", "--states=R", "--format=%i"])
        return [job for job in listed.decode().split() if int(job) > first]

    first = int(subprocess.check_output(["sbatch", "--parsable", "-o/dev/null", "--wrap=true"])) + 1
    with subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, text=True) as applying:
        wait_for(lambda: running_shards() or applying.poll() is not None)
        subprocess.run(["scancel", "--signal=KILL", "--full", running_shards()[0]], check=True)
        printed = applying.communicate(timeout=PATIENCE)[0]
    [log] = (path.read_text() for path in work.glob("out/_rebatch/*/snakemake.log"))
    assert applying.returncode == 0 and "90 rows, 0 failed" in printed, log
    assert "Trying to restart" in log
    want = [run_model(work / "tiny.onnx", x=row[None])[0][0] for row in rows]
    got = pq.read_table(work / "out").sort_by("row")["y"].to_pylist()
    np.testing.assert_allclose(got, want, atol=1e-5)
    assert not list(tmp_path.rglob("hit"))


def _passed_jobs(work, profile, *arguments):
    """Run the pipeline, check what holds for every run, and return the cluster jobs by stage."""
    command = [sys.executable, "-m", "snakemake", "--snakefile", ROOT / "Snakefile", "--retries=0"]
    command += ["--profile", ROOT / "profiles" / profile, *OVERRIDES[profile], *arguments]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=PATIENCE)
    logs = [path for pattern in ("*.log", "*.out") for path in work.rglob(pattern)]
    printed = done.stderr + "".join(path.read_text() for path in logs)
    assert done.returncode == 0, printed
    assert "affinity" not in printed.lower()

    [model] = json.loads((work / "results/summary.json").read_text())["models"]
    assert model["status"] == "pass"
    jobs = {job["stage"]: job for job in model["jobs"]}
    assert jobs.pop("publish")["job_id"] is None
    assert len({job["job_id"] for job in jobs.values()} - {None}) == len(jobs) >= 3
    return jobs


def _threads_per_core():
    """Slurm grants whole cores, so where a core has two hardware threads one CPU comes as two."""
    return int(subprocess.check_output(["sinfo", "--noheader", "--format=%Z"]))
