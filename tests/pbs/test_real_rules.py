import json

from pbs.server import ROOT
from pbs.tiny import write_project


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
