"""A Snakemake executor for PBS Professional, OpenPBS and Torque. It submits, polls and cancels."""

from snakemake_interface_executor_plugins.settings import CommonSettings

from snakemake_executor_plugin_pbs.executor import Executor
from snakemake_executor_plugin_pbs.settings import ExecutorSettings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    auto_deploy_default_storage_provider=False,
    pass_envvar_declarations_to_cmd=False,  # the job script exports them, quoted for a shell
)
