import shlex
import subprocess

import pytest
import yaml
from executor_plugin.server import AWKWARD, ROOT
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_pbs import ExecutorSettings as Site
from snakemake_executor_plugin_pbs.request import Request, job_name, job_script, qsub_arguments

CPU = Request(threads=8, mem_mb=16000, minutes=60)
GPU = Request(threads=8, mem_mb=16000, minutes=60, gpus=2)
EXCLUSIVE = Request(threads=1, mem_mb=100, minutes=6001, queue="bench", exclusive=True)
PRO = Site(project="P1", queue="main", gpu_queue="gpu")
NO_SELECT = Site(
    resources="ncpus={threads},mem={mem_gb}gb{gpu},walltime={walltime},jobfs=10gb",
    gpu=",ngpus={gpus}",
    exclusive="",
    project="P1",
    project_flag="-P",
)
EXTRAS = Site(
    resources="select=1:ncpus={threads}:mem={mem_gb}gb:scratch_local=10gb{gpu},walltime={walltime}",
    extra="-l filesystems=home:eagle",
)
TORQUE = Site(
    resources="nodes=1:ppn={threads}{gpu},mem={mem_gb}gb,walltime={walltime}",
    gpu=":gpus={gpus}",
    exclusive="naccesspolicy=singlejob",
)
HOUR = "walltime=01:00:00"


@pytest.mark.parametrize(
    ("site", "asked", "expected"),
    [
        (Site(), CPU, f"-l select=1:ncpus=8:mem=16000mb,{HOUR}"),
        (PRO, CPU, f"-A P1 -q main -l select=1:ncpus=8:mem=16000mb,{HOUR}"),
        (PRO, GPU, f"-A P1 -q gpu -l select=1:ncpus=8:mem=16000mb:ngpus=2,{HOUR}"),
        (
            PRO,
            EXCLUSIVE,
            "-A P1 -q bench -l select=1:ncpus=1:mem=100mb,walltime=100:01:00,place=excl",
        ),
        (NO_SELECT, CPU, f"-P P1 -l ncpus=8,mem=16gb,{HOUR},jobfs=10gb"),
        (NO_SELECT, GPU, f"-P P1 -l ncpus=8,mem=16gb,ngpus=2,{HOUR},jobfs=10gb"),
        (NO_SELECT, EXCLUSIVE, "-P P1 -q bench -l ncpus=1,mem=1gb,walltime=100:01:00,jobfs=10gb"),
        (
            EXTRAS,
            CPU,
            f"-l select=1:ncpus=8:mem=16gb:scratch_local=10gb,{HOUR} -l filesystems=home:eagle",
        ),
        (TORQUE, CPU, f"-l nodes=1:ppn=8,mem=16gb,{HOUR}"),
        (TORQUE, GPU, f"-l nodes=1:ppn=8:gpus=2,mem=16gb,{HOUR}"),
        (
            TORQUE,
            EXCLUSIVE,
            "-q bench -l nodes=1:ppn=1,mem=1gb,walltime=100:01:00,naccesspolicy=singlejob",
        ),
        (Site(resources="x=1", project=AWKWARD), CPU, f"-A {shlex.quote(AWKWARD)} -l x=1"),
    ],
)
def test_qsub_arguments(site, asked, expected):
    assert qsub_arguments(site, asked, "n") == shlex.split(
        f"qsub -N n -j oe -o n.out {expected} n.sh"
    )


def test_the_shipped_profile_spells_out_the_defaults():
    profile = yaml.safe_load((ROOT / "profiles/pbs/config.yaml").read_text())
    given = {k[4:].replace("-", "_"): v for k, v in profile.items() if k.startswith("pbs-")}
    assert Site(**given) == Site()


@pytest.mark.parametrize(
    ("site", "asked", "message"),
    [
        (Site(resources="ncpus={cpus}"), CPU, "pbs-resources: .*'cpus'.* may use {threads}"),
        (Site(resources="ncpus={threads"), CPU, "pbs-resources: cannot fill in"),
        (Site(gpu=":ngpus={n}"), CPU, "pbs-gpu: .* may use {gpus}"),
        (Site(resources="ncpus={threads}"), GPU, "needs a GPU, but pbs-resources"),
        (Site(extra="-M 'me"), CPU, "pbs-extra: cannot split"),
    ],
)
def test_a_bad_setting_is_named(site, asked, message):
    with pytest.raises(WorkflowError, match=message):
        qsub_arguments(site, asked, "n")


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("verify", "verify-t"), ("3 $(é)/", "j3______-t"), ("x" * 300, "x" * 200 + "-t")],
)
def test_job_name(rule, expected):
    assert job_name(rule, "t") == expected


@pytest.mark.parametrize(
    ("prologue", "command", "exit_status", "printed"),
    [
        (["A=1 # a comment", "B=2"], 'echo "$A$B$TEXT"', "0\n", f"12{AWKWARD}\n"),
        ([], "exit 7", "7\n", ""),
        (["false"], "echo reached", "1\n", ""),
        ([], "kill -TERM $$", None, ""),
    ],
)
def test_job_script(tmp_path, prologue, command, exit_status, printed):
    (folder := tmp_path / AWKWARD).mkdir()
    script = job_script(
        command,
        workdir=folder,
        umask=0o022,
        environment={"TEXT": AWKWARD},
        prologue=prologue,
        exit_file=folder / "exit",
        cancel_file=folder / "void",
    )
    done = subprocess.run(["bash"], input=script, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == printed
    assert ((folder / "exit").read_text() if (folder / "exit").exists() else None) == exit_status
