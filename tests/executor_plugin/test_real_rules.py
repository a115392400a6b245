import json

import pytest
from executor_plugin.server import ROOT
from executor_plugin.tiny import write_project
from support import by_name, policy, trust


@pytest.fixture(autouse=True)
def _fewer_polls(server):
    """Each poll starts a process, which would take CPU time from the jobs."""
    server.poll_seconds = 0.1


def test_a_job_killed_on_every_attempt_leaves_a_report_with_the_cause(server):
    outdir = server.work / "results 'a' $(touch hit) {b}"
    write_project(server.work, outdir=outdir.name, threads=48)
    server.plan(history=True, benchmark=["walltime"])
    assert server.run("--snakefile", ROOT / "Snakefile") == 1, server.printed

    [model] = json.loads((outdir / "summary.json").read_text())["models"]
    assert model["status"] == "error"
    assert "exceeded its walltime" in model["cause"], server.printed
    assert "exceeded its walltime" in (outdir / "report.html").read_text()
    ids = {job["stage"]: job["job_id"] for job in model["jobs"]}
    assert (ids["convert"], ids["verify"], ids["publish"]) == ("1.head", "2.head", None)
    assert ": verify is PBS job 2.head" in server.printed
    assert (outdir / model["published"]).stat().st_mode & 0o777 == 0o640

    assert ":ncpus=48:" in server.requests("verify")[0]
    asked = server.requests("benchmark")
    assert len(set(asked)) == 3 and all(request.endswith(",place=excl") for request in asked)
    assert not list(server.work.parent.rglob("hit"))


def test_a_new_checkpoint_of_a_series_needs_no_exclusive_job(server):
    settings = {"tune": {"seconds": 0.005}}
    write_project(server.work, checkpoints="ckpt", **settings)
    for step in (1, 2):
        policy(server.work / f"ckpt/step_{step}.onnx", seed=step)
        trust(server.work)
        earlier = len(server.calls("qsub"))
        assert server.run("--snakefile", ROOT / "Snakefile") == 0, server.printed
        exclusive = ["place=excl" in " ".join(call) for call in server.calls("qsub")[earlier:]]
        assert sum(exclusive) == (2 if step == 1 else 0)
    assert by_name(server.work / "results")["step_2"]["timings_from"] == "step_1"

    dry_run = ("--snakefile", ROOT / "Snakefile", "--dry-run")
    server.run(*dry_run)
    assert server.printed.count("Up to date") == 2
    server.run(*dry_run, "--pbs-queue", "other")
    assert "another kind of node" in server.printed
    assert server.printed.count("may not be needed") == 2
