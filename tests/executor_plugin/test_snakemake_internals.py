"""The executor relies on parts of Snakemake that are outside its plugin interface.

These tests name the part that changed when a new release of Snakemake breaks one.
"""

import inspect
import subprocess
from unittest import mock

import pytest
from executor_plugin.server import AWKWARD
from snakemake.api import Workflow  # importing snakemake.workflow first is a circular import
from snakemake.jobs import GroupJob, Job
from snakemake.scheduling.job_scheduler import JobScheduler
from snakemake_interface_executor_plugins import utils

from snakemake_executor_plugin_pbs.jobs import shell_quoting


def test_the_patched_function_has_the_expected_parameters():
    function = getattr(utils, "format_cli_value", None)
    parameters = function and list(inspect.signature(function).parameters)
    assert parameters == ["value", "quote", "base64_encode"], (
        "Snakemake's format_cli_value has moved or changed. Update jobs.shell_quoting."
    )


@pytest.mark.parametrize("value", [AWKWARD, [AWKWARD]], ids=["text", "list"])
def test_snakemake_quotes_arguments_through_the_patched_function(tmp_path, value):
    original = utils.format_cli_value
    with shell_quoting():
        arguments = utils.format_cli_arg("--config", value)
    assert utils.format_cli_value is original
    command = ["bash", "-c", f"printf '%s\\n' {arguments}"]
    shell = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert shell.stdout.splitlines() == ["--config", AWKWARD], (
        "Snakemake's format_cli_arg no longer quotes with format_cli_value, so a shell would "
        "expand users' text. Update jobs.shell_quoting."
    )


@pytest.mark.parametrize(("attempt", "retried"), [(2, True), (3, False)])
def test_setting_the_attempt_past_the_limit_prevents_a_retry(attempt, retried):
    cause = "Snakemake decides on retries differently. Update Executor._fail."
    for kind in (Job, GroupJob):
        assert hasattr(kind, "restart_times"), cause
        assert getattr(getattr(kind, "attempt", None), "fset", None), cause
    assert hasattr(JobScheduler, "_handle_error"), cause
    job = mock.MagicMock(attempt=attempt, restart_times=2)
    JobScheduler._handle_error(mock.MagicMock(), job)
    assert (job.attempt > attempt) == retried, cause


def test_the_workflow_tells_where_conda_is():
    assert hasattr(Workflow, "conda_base_path"), (
        "Snakemake's Workflow.conda_base_path is gone. Update Executor._write_script."
    )
