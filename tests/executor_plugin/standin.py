"""Stand-ins for qsub, qstat and qdel, which answer as OpenPBS does.

Run as `standin.py STATE COMMAND ARGUMENT...`. `STATE/plan.json` gives, by rule, what happens to
each of its submissions, in order. The last entry repeats, and the default is "run".
"""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

STATE = Path(sys.argv[1])
PLAN = json.loads((STATE / "plan.json").read_text())
REFUSALS = {
    "full": (38, "qsub: would exceed complex's per-user limit"),
    "down": (162, "Connection refused\nqsub: cannot connect to server head (errno=15010)"),
    "over": (39, "qsub: would exceed complex's per-user limit on resource ncpus"),
    "stopping": (212, "qsub: Request not allowed: Server shutting down"),
    "busy": (1, "qsub: submit error (pbs_server is currently too busy to service this request)"),
    "garbled": (185, "qsub: submit error (Batch protocol error)"),
    "barred": (162, "qsub: submit error (request not authorized from host login)"),
    "large": (188, "qsub: Job violates queue and/or server resource limits"),
}
KILLS = {"walltime": -29, "memory": -27, "vanish": None}
NEVER = "Can Never Run: Insufficient amount of resource: ncpus (R: 800 A: 8 T: 8)"


def calls(command):
    lines = (STATE / "calls").read_text().splitlines()
    return [call for call in map(json.loads, lines) if call[0] == command]


def fail(status, message):
    print(message, file=sys.stderr)
    sys.exit(status)


def save(number, **job):
    partial = STATE / f"{number}.{os.getpid()}"
    partial.write_text(json.dumps(job))
    partial.replace(STATE / f"{number}.job")


def options(arguments):
    return dict(zip(arguments[:-1:2], arguments[1::2], strict=True))


def qsub(arguments):
    given = options(arguments)
    rule = given["-N"].rpartition("-")[0]
    attempt = sum(options(call[1:])["-N"].rpartition("-")[0] == rule for call in calls("qsub")) - 1
    outcomes = PLAN["outcomes"].get(rule, ["run"])
    outcome = outcomes[min(attempt, len(outcomes) - 1)]
    if not re.fullmatch(r"[A-Za-z0-9._+-]{1,230}", given["-N"]):
        fail(2, "qsub: illegal -N value")
    if given.get("-q", "workq") not in ("workq", "bench"):
        fail(170, "qsub: Unknown queue")
    if re.search(r"(^|,)ncpus=", given["-l"]) and re.search("place=|select=", given["-l"]):
        fail(2, 'qsub: "-lresource=" cannot be used with "select" or "place", resource is: ncpus')
    if outcome in REFUSALS:
        fail(*REFUSALS[outcome])
    number = len(calls("qsub"))
    if outcome in KILLS:
        save(number, job_state="F", Exit_status=KILLS[outcome])
    elif outcome == "moved":
        save(number, job_state="M", substate=92)
    elif outcome == "never":
        save(number, job_state="Q", comment=NEVER)
    else:
        save(number, job_state="R" if outcome == "run" else "Q")
        (STATE / f"{number}.sh").write_bytes(Path(arguments[-1]).read_bytes())
        if (runner := os.fork()) == 0:
            mom(number, outcome, given["-N"], Path(given["-o"]).absolute())
            sys.exit()
        os.setpgid(runner, runner)
        (STATE / f"{number}.pid").write_text(str(runner))
    if outcome == "cut off":
        fail(183, "qsub: End of File")
    print(f"{number}.head")
    if outcome == "unconfirmed":
        fail(162, "qsub: Communication failure")


def mom(number, outcome, name, output):
    """Run one job, as PBS's execution daemon pbs_mom does on a node."""
    for stream in (1, 2):  # the caller of qsub reads them to their end
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    import subprocess  # every call of qstat would otherwise pay for it

    while not (STATE / f"{number}.pid").exists():  # qsub must write it before it is removed
        time.sleep(0.01)
    if outcome == "late":  # the job leaves the server several polls before its files appear
        save(number, job_state="F")
        seen = len(calls("qstat"))
        while len(calls("qstat")) < seen + 4:
            time.sleep(0.02)
    while outcome in ("held", "unconfirmed", "cut off") and not (STATE / "release").exists():
        time.sleep(0.02)
    home = os.environ["HOME"]
    environment = {"HOME": home, "PATH": "/usr/bin:/bin", "NCPUS": "64"}
    if "WARM_START_ADDRESS" in os.environ:
        environment |= {name: os.environ[name] for name in ("WARM_START_ADDRESS", "PYTHONPATH")}
    done = subprocess.run(
        ["/bin/bash", STATE / f"{number}.sh"],
        cwd=home,
        env=environment | {"PBS_JOBID": f"{number}.head", "PBS_JOBNAME": name},
        umask=0o077,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if output.parent.is_dir():
        output.write_bytes(done.stdout)
    (STATE / f"{number}.pid").unlink(missing_ok=True)
    save(number, job_state="F", Exit_status=done.returncode)


def qstat(arguments):
    if arguments == ["--version"]:
        if PLAN["torque"]:
            fail(0, "Version: 6.1.3\nCommit: 0")
        print("pbs_version = 23.06.06")
        return
    if PLAN["torque"] and "-E" in arguments:  # there it takes the next argument as its value
        del arguments[arguments.index("-E") : arguments.index("-E") + 2]
    if (STATE / "down").exists():
        fail(255, "Connection refused\nqstat: cannot connect to server head (errno=15010)")
    if "-x" in arguments and not PLAN["history"]:
        fail(1, "qstat: PBS is not configured to maintain job history")
    ids = [argument for argument in arguments if not argument.startswith("-")]
    with (STATE / "connections").open("a") as file:
        print(1 if "-E" in arguments else len(ids), file=file)
    errors = []
    for job_id in ids:
        job = json.loads((STATE / f"{job_id.partition('.')[0]}.job").read_text())
        if job["job_state"] not in "FM" or "-x" in arguments:
            if "-f" not in arguments:
                print(f"{job_id}  {job['job_state']}")
                continue
            print(f"Job Id: {job_id}.example.org")
            for name, value in job.items():
                if value is not None:
                    print("\n\t".join(re.findall(".{1,40}", f"    {name} = {value}")))
            print()
        elif PLAN["history"]:
            errors.append((35, f"qstat: {job_id} Job has finished, use -x or -H"))
        else:
            errors.append((153, f"qstat: Unknown Job Id {job_id}"))
    if "-E" in arguments:  # one request, which succeeds if the server lists any of its jobs
        errors = errors[-1:] if len(errors) == len(ids) else []
    if errors:
        fail(errors[-1][0], "\n".join(message for _, message in errors))


def qdel(arguments):
    if (STATE / "down").exists():
        fail(162, "qdel: cannot connect to server head (errno=15010)")
    for number in (job_id.partition(".")[0] for job_id in arguments):
        if (pid := STATE / f"{number}.pid").exists():
            os.killpg(int(pid.read_text()), signal.SIGKILL)
            pid.unlink()
        save(number, job_state="F", Exit_status=271)


if __name__ == "__main__":
    with (STATE / "calls").open("a") as file:
        file.write(json.dumps(sys.argv[2:]) + "\n")
    {"qsub": qsub, "qstat": qstat, "qdel": qdel}[sys.argv[2]](sys.argv[3:])
