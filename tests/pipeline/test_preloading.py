"""Jobs as forks of the process that has imported the libraries."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from pipeline.in_process import planned
from support import policy

from rebatch.pipeline import preloading

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a preloader")

# Prints whether the job had to make a fork of its own.
JOB = """if True:
    import os, sys
    forks = []
    from rebatch.pipeline.preloading import run_job
    os.register_at_fork(after_in_parent=lambda: forks.append(1))
    status = run_job("rebatch.pipeline.jobs:run_stage", "job.log", sys.argv[1], "1")
    print(bool(forks))
    sys.exit(status)
"""


@pytest.fixture(scope="module")
def warm_start():
    """These tests look at the processes of a preloader, so they need a real one."""


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def is_at_work(fork):
    """Whether it has taken its job, and so writes where the job does, and has come to a halt."""
    writes_to = Path(f"/proc/{fork.pid}/fd/2").readlink()
    return "pipe" in str(writes_to) and fork.status() == psutil.STATUS_SLEEPING


def test_a_fork_stands_in_for_its_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy(tmp_path / "m.onnx")
    run = planned("m.onnx")
    run.start()
    run.release()
    [task] = run.plan.models
    task.folder("convert").mkdir()
    record, log = task.record("convert"), task.log("convert")

    def start(output=record, **environment):
        return subprocess.Popen(
            [sys.executable, "-c", JOB, output],
            env=os.environ | environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def end(job):
        return job.communicate(timeout=60)[0].splitlines(), job.returncode

    others = psutil.Process().children()
    with preloading.serving(["rebatch.pipeline.stages"]):
        [preloader] = set(psutil.Process().children()) - set(others)
        assert end(start()) == (["False"], 0) and record.exists()

        outdated = task.home / "0" / record.name
        assert end(start(outdated)) == (["False"], 1)
        assert "earlier run" in Path("job.log").read_text()

        log.unlink()
        os.mkfifo(log)  # nobody reads it, so a job hangs
        wait_for(lambda: not preloader.children())
        for kills_fork in (True, False):
            job = start()
            [fork] = wait_for(lambda: [f for c in preloader.children() for f in c.children()])
            wait_for(lambda fork=fork: is_at_work(fork))
            (fork if kills_fork else job).kill()
            assert end(job)[1] != 0
            assert "killed by signal 9" in preloading.logged_cause(Path("job.log"))
            wait_for(lambda: not preloader.children())
    assert not preloader.is_running()
    assert end(start(outdated)) == (["True"], 1)
    assert end(start(REBATCH_PRELOADER="gone")) == (["False"], 1)
    assert "was killed" in preloading.logged_cause(Path("job.log"))
