"""Run the executor against the stand-in server.

Snakemake takes seconds to start, so one run covers several faults, with one rule for each.
"""

import re
import signal

import pytest
from executor_plugin.server import AWKWARD, PATIENCE, Server, wait_for

PREAMBLE = """
from rebatch.pipeline.snakemake_internals import exit_promptly
exit_promptly()
"""
RULE = """
rule {name}:
    output: "out/{name}"
    log: "logs/deep/{name}.log"
    threads: 48
    resources:
        mem_mb=lambda wildcards, attempt: 1000 * attempt,
        runtime=lambda wildcards, attempt: 45 * attempt,
        pbs_queue="{queue}",
    shell: "false"
"""
# The real job script runs, but its prologue does the work, so that no job has to start Snakemake.
WORK = """
rule=${PBS_JOBNAME%-*}
echo $rule >> ran
mkdir -p out logs/deep
case $rule in
    explained) echo "Cause: the disk is full" > logs/deep/$rule.log; exit 1;;
    cached) echo "Cgroup memory limit exceeded: 1gb"
        echo "Cause: the disk is full" > logs/deep/$rule.log; exit 1;;
    starved) echo "Cgroup memory limit exceeded: 1gb"; exit 137;;
    silent) exit 3;;
    signalled) exit 137;;
esac
touch out/$rule
exit 0
"""


def workflow(server, *names):
    queues = {"misrouted": "nowhere"}
    rules = [RULE.format(name=name, queue=queues.get(name, "workq")) for name in names]
    target = f"rule all:\n    input: {[f'out/{name}' for name in names]}\n"
    (server.work / "Snakefile").write_text("".join([PREAMBLE, target, *rules]))
    (server.work / "work.sh").write_text(WORK)
    return ["--keep-going", "--nolock", "--ignore-incomplete", "--pbs-prologue", ". ./work.sh"]


def causes(server, rule):
    log = server.work / f"logs/deep/{rule}.log"
    lines = log.read_text().splitlines() if log.exists() else []
    return [line for line in lines if line.startswith("Cause: ")]


def ran(server):
    return sorted((server.work / "ran").read_text().split())


# For each rule: what happens to its submissions, how many are expected (None if that depends on
# the other rules), and the cause that its log should hold, or None if it should succeed.
FAULTS = {
    "plain": (["run"], 1, None),
    "crowded": (["full", "full", "full", "run"], 4, None),
    "unreachable": (["down", "down", "down", "run"], 4, None),
    "patient": (["stopping", "busy", "over", "run"], 4, None),
    "misheard": (["garbled", "run"], 2, None),
    "unwelcome": (["barred"], 1, "PBS refused the job: qsub: submit error (request not authorized"),
    "oversized": (["over"], None, "though this run has no other there: qsub: would exceed"),
    "moved": (["moved"], 3, "vanished with no exit status"),
    "cached": (["run"], 3, "Cause: the disk is full"),
    "starved": (["run"], 3, "killed by signal 9. It reached its memory limit"),
    "recovers": (["walltime", "run"], 2, None),
    "slow": (["walltime"], 3, "was killed: it exceeded its walltime"),
    "greedy": (["memory"], 3, "was killed: it exceeded its memory"),
    "lost": (["vanish"], 3, "vanished with no exit status"),
    "misrouted": (["run"], 1, "PBS refused the job: qsub: Unknown queue"),
    "huge": (["large"], 1, "qsub: Job violates queue and/or server resource limits"),
    "outgrown": (["memory", "large"], 2, "resource limits. This was a retry, after: PBS job"),
    "impossible": (["never"], 1, "Can Never Run: Insufficient amount of resource: ncpus (R: 800"),
    "explained": (["run"], 3, "Cause: the disk is full"),
    "silent": (["run"], 3, "exited with status 3"),
    "signalled": (["run"], 3, "was killed by signal 9"),
}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, warm_start):
    """A finished run that met every fault above, on a server with history."""
    server = Server(tmp_path_factory.mktemp("faults"))
    server.plan(history=True, **{rule: outcomes for rule, (outcomes, _, _) in FAULTS.items()})
    try:
        assert server.run(*workflow(server, *FAULTS), "--latency-wait=0") == 1, server.printed
        yield server
    finally:
        server.stop()


@pytest.mark.parametrize("rule", FAULTS)
def test_fault(faulty, rule):
    _, submissions, cause = FAULTS[rule]
    made = len(faulty.requests(rule))
    assert made == submissions if submissions else made >= 6
    assert (faulty.work / "out" / rule).exists() == (cause is None)
    assert [cause in line for line in causes(faulty, rule)] == ([True] if cause else [])


def test_a_kill_raises_the_request_and_a_full_queue_does_not(faulty):
    first = "select=1:ncpus=48:mem=1000mb,walltime=00:45:00"
    assert faulty.requests("recovers") == [first, "select=1:ncpus=48:mem=2000mb,walltime=01:30:00"]
    assert set(faulty.requests("crowded")) == {first}


def test_a_job_that_can_never_run_is_deleted(faulty):
    assert len(faulty.calls("qdel")) == 1
    wait_for(lambda: not faulty.live())
    assert "Can Never Run" in faulty.printed


def test_without_history_a_vanished_job_fails_even_if_its_output_exists(server):
    server.plan(lost=["held"])
    controller = server.start(*workflow(server, "lost"), "--retries=0", "--latency-wait=1")
    wait_for(server.live)
    (server.work / "out").mkdir(exist_ok=True)
    (server.work / "out/lost").touch()
    (server.state / "1.job").write_text('{"job_state": "F"}')
    assert controller.wait(PATIENCE) == 1
    assert "PBS job 1.head vanished" in causes(server, "lost")[0]
    assert not (server.work / "out/lost").exists()
    assert not any("-x" in call for call in server.calls("qstat"))


@pytest.mark.parametrize(("torque", "connections"), [(False, 1), (True, 3)])
def test_a_poll_is_one_connection_where_qstat_can_group_jobs(server, torque, connections):
    server.plan(torque=torque, a=["held"], b=["held"], c=["held"])
    controller = server.start(*workflow(server, "a", "b", "c"), "--retries=0")
    wait_for(lambda: len(server.live()) == 3)
    before = len(server.calls("qstat"))
    wait_for(lambda: len(server.calls("qstat")) >= before + 4)
    assert (server.state / "connections").read_text().split()[-2:] == [str(connections)] * 2
    assert any("-E" in call for call in server.calls("qstat")) != torque
    (server.state / "release").touch()
    assert controller.wait(PATIENCE) == 0, server.printed


def test_outage_late_exit_status_and_lost_reply(server):
    server.plan(a=["held"], b=["held"], late=["late"], twice=["unconfirmed", "cut off", "held"])
    controller = server.start(*workflow(server, "a", "b", "late", "twice"), "--retries=0")
    wait_for(lambda: (server.work / "out/late").exists() and len(server.live()) == 5)
    (server.state / "down").touch()
    before = len(server.calls("qstat"))
    wait_for(lambda: len(server.calls("qstat")) >= before + 3)
    during = server.calls("qstat")[before + 2]
    (server.state / "down").unlink()
    (server.state / "release").touch()
    assert controller.wait(PATIENCE) == 0, server.printed
    wait_for(lambda: not server.live())
    assert ran(server) == ["a", "b", "late", "twice"]
    assert during[:2] == ["-E", "-f"] and len(during[2:]) >= 3  # one call for all jobs
    assert "qstat will be tried again in 0.04 s" in server.printed
    assert server.calls("qdel") == []


def test_the_profile_edited_for_a_site_without_select(server):
    """Empty values in the profile must stay empty, and not turn into the profile's folder."""
    shipped = (server.profile / "config.yaml").read_text()
    site = re.search(r"# Sites without `select`.*\n((?:# pbs-.*\n)+)", shipped)[1]
    server.profile = server.home
    edited = shipped + site.replace("# ", "") + 'pbs-queue: ""\npbs-extra: ""\n'
    (server.profile / "config.yaml").write_text(edited)
    assert server.run(*workflow(server, "benchmark")) == 0, server.printed
    assert server.requests("benchmark") == ["ncpus=48,mem=1gb,walltime=00:45:00,jobfs=10gb"]


def test_ctrl_c_deletes_every_job(server):
    server.plan(a=["held"], b=["held"], c=["full"])
    controller = server.start(*workflow(server, "a", "b", "c"))
    wait_for(lambda: len(server.live()) == 2 and server.requests("c"))
    live = server.live()
    controller.send_signal(signal.SIGINT)
    assert controller.wait(PATIENCE) != 0
    assert [set(call) for call in server.calls("qdel")] == [live]
    assert not server.live()
    assert causes(server, "a") == causes(server, "c") == ["Cause: the run was stopped"]


def test_jobs_that_ctrl_c_cannot_reach_do_no_work(server):
    server.plan(a=["held"])
    controller = server.start(*workflow(server, "a"))
    wait_for(lambda: server.calls("qstat"))
    (server.state / "down").touch()
    controller.send_signal(signal.SIGINT)
    assert controller.wait(PATIENCE) != 0
    assert "Could not delete PBS jobs 1.head" in server.printed
    (server.state / "release").touch()
    wait_for(lambda: not server.live())
    assert not (server.work / "ran").exists()


def test_rerun_after_the_controller_is_killed(server):
    server.plan(alive=["held"], dropped=["held"])
    controller = server.start(*workflow(server, "done", "alive", "dropped"))
    wait_for(lambda: server.printed.count("is PBS job") == 3 and len(server.live()) == 2)
    controller.kill()
    controller.wait()

    controller = server.start(*workflow(server, "done", "alive", "added"))
    wait_for(lambda: "of an earlier run" in server.printed and len(server.calls("qdel")) == 1)
    wait_for(lambda: (server.work / "out/added").exists())
    (server.state / "release").touch()
    assert controller.wait(PATIENCE) == 0, server.printed
    assert ran(server) == ["added", "alive", "done"]
    assert len(server.calls("qsub")) == 4
    assert not list(server.work.glob(".snakemake/pbs/*/*.json"))


def test_paths_and_values_reach_the_job_as_text(server, monkeypatch):
    monkeypatch.setenv("PASSED", AWKWARD)
    snakefile, settings = server.work / f"{AWKWARD}.smk", server.work / f"{AWKWARD}.yaml"
    inside = server.work / f"inside {AWKWARD}"
    inside.mkdir()
    name = "it's $(touch hit) `touch hit`"
    (inside / f"{name}.in").touch()
    settings.write_text("filed: from the file")
    snakefile.write_text(
        f"{PREAMBLE}import os\n"
        "rule only:\n"
        "    input: '{name}.in'\n"
        "    output: '{name}.txt'\n"
        "    params: texts=lambda _: [config['given'], config['filed'], os.environ['PASSED']]\n"
        "    shell: 'printf \"%s\\\\n\" {params.texts:q} > {output:q}'\n"
    )
    given = 'it\'s "$(touch hit)" `touch hit` \\n'
    status = server.run(
        f"{name}.txt",
        *("--snakefile", snakefile, "--directory", inside, "--configfile", settings),
        *("--config", f"given={given}", "--envvars", "PASSED", "--retries=0"),
    )
    assert status == 0, server.printed
    written = inside / f"{name}.txt"
    assert written.read_text().splitlines() == [given, "from the file", AWKWARD]
    assert written.stat().st_mode & 0o777 == 0o640
    assert not list(server.work.parent.rglob("hit"))
