"""Each test names the function that a new release of Snakemake has broken."""

import subprocess
import sys
import threading
from unittest import mock

import pytest
from snakemake.api import SnakemakeApi
from snakemake.scheduling.job_scheduler import JobScheduler
from snakemake.settings.types import (
    DeploymentMethod,
    DeploymentSettings,
    OutputSettings,
    ResourceSettings,
)
from support import ROOT

from rebatch.pipeline import snakemake_internals as internals


@pytest.fixture(params=[False, True])
def is_set(request):
    return request.param


@pytest.fixture
def workflow(tmp_path, monkeypatch, is_set):
    monkeypatch.chdir(tmp_path)
    (snakefile := tmp_path / "Snakefile").write_text("rule all:\n    output: 'x'\n")
    deployment = DeploymentSettings(deployment_method=[DeploymentMethod.CONDA] * is_set)
    with SnakemakeApi(OutputSettings(dryrun=is_set)) as api:
        yield api.workflow(
            ResourceSettings(cores=1), deployment_settings=deployment, snakefile=snakefile
        )._workflow


def test_is_controller(workflow):
    assert internals.is_controller(workflow)


def test_is_dry_run(workflow, is_set):
    assert internals.is_dry_run(workflow) == is_set


def test_deploys_software(workflow, is_set):
    assert internals.deploys_software(workflow) == is_set


def test_set_total(workflow):
    internals.set_total(workflow, "local_gpu", 3)
    assert workflow.global_resources["local_gpu"] == 3


def test_lift_cap_on_threads(workflow):
    internals.lift_cap_on_threads(workflow)
    assert workflow.cores == sys.maxsize


def test_exit_promptly(tmp_path):
    (tmp_path / "Snakefile").write_text(
        "from rebatch.pipeline.snakemake_internals import exit_promptly\n"
        "exit_promptly()\n"
        "rule:\n    output: touch('done')\n"
    )
    command = [sys.executable, "-m", "snakemake", "--cores=1", "--max-jobs-per-timespan=9/1h"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=100)


def test_the_scheduler_is_still_woken_after_exit_promptly(monkeypatch):
    monkeypatch.setattr(JobScheduler, "_schedule_reevalutation", None)
    internals.exit_promptly()
    scheduler = mock.Mock(_open_jobs=threading.Semaphore(0))
    JobScheduler._schedule_reevalutation(scheduler, 0)
    assert scheduler._open_jobs.acquire(timeout=100)


def test_site():
    options = ["--profile", str(ROOT / "profiles/pbs"), "--pbs-queue=short"]
    options += ["--set-resources=tune:pbs_queue='a'", "--set-threads=tune=3"]
    site = internals.site([*options, "--default-resources", "constraint=fast"])
    assert (site.executor, site.plugin_settings.queue, site.threads) == (
        "pbs",
        "short",
        {"tune": 3},
    )
    assert (site.resources["tune"]["pbs_queue"], site.default_resources["constraint"]) == (
        "a",
        "fast",
    )
    assert (internals.site(["--cores=3"]).cores, internals.site([]).executor) == (3, None)
