"""All that the workflows use of Snakemake beyond its documented interfaces.

Each function has a test that names it when a new Snakemake breaks it, and pyproject.toml admits
only the tested releases.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from snakemake.cli import parse_args
from snakemake.common.configfile import load_configfile
from snakemake.scheduling.job_scheduler import JobScheduler
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from rebatch.pipeline.nodes import Site


def is_controller(workflow: Any) -> bool:
    """False in a cluster's job, which reads the Snakefile again."""
    return bool(workflow.is_main_process)


def is_dry_run(workflow: Any) -> bool:
    return bool(workflow.output_settings.dryrun)


def deploys_software(workflow: Any) -> bool:
    """Whether jobs run in a conda environment or a container."""
    return bool(workflow.deployment_settings.deployment_method)


def config_files(workflow: Any) -> list[tuple[Path, Mapping[str, Any]]]:
    """Each config file with Snakemake's reading of it. Later ones override earlier ones.

    A pipe is left out, since it can be read only once.
    """
    options = workflow.config_settings
    named = list(options.configfiles)
    is_replaced = options.replace_workflow_config and options.overwrite_config
    files = map(Path, [*([] if is_replaced else workflow.configfiles[len(named) :]), *named])
    return [(file, load_configfile(file)) for file in files if file.is_file()]


def config_options(workflow: Any) -> tuple[Mapping[str, Any], Sequence[str]]:
    """The values of `--config`, and its `KEY=VALUE` words as they were typed."""
    return workflow.config_settings.config, workflow.config_settings.config_args or ()


def set_total(workflow: Any, resource: str, total: int) -> None:
    """A total in a profile would be lost to the user's own `--resources`."""
    workflow.register_resource(resource, total)


def lift_cap_on_threads(workflow: Any) -> None:
    """A dry run takes an unset `cores` for 1 even on a cluster, and caps every request at it."""
    set_total(workflow, "_cores", sys.maxsize)


def exit_promptly() -> None:
    """Spare this process, which may be a cluster's job, two delays at its exit.

    Python would wait for a timer of one second that the scheduler leaves running, and then collect
    the garbage of all that Snakemake has imported.
    """

    def reevaluate_later(scheduler: Any, delay: int) -> None:
        timer = threading.Timer(delay, scheduler._open_jobs.release)
        timer.daemon = True
        timer.start()

    JobScheduler._schedule_reevalutation = reevaluate_later  # in Snakemake's spelling
    atexit.register(gc.freeze)


def site(arguments: Sequence[str] | None = None) -> Site:
    """Snakemake tells a Snakefile neither its executor nor that one's settings, so its options and
    profiles are parsed once more. A program that calls Snakemake's API has none."""
    if arguments is None and "snakemake" not in Path(sys.argv[0]).parts[-2:]:
        return Site()
    with contextlib.redirect_stderr(io.StringIO()):  # it names the profiles again
        options = parse_args(sys.argv[1:] if arguments is None else list(arguments))[1]
    plugin = ExecutorPluginRegistry().get_plugin(options.executor or "local")
    threads = {rule: n.raw for rule, n in options.set_threads.items() if isinstance(n.raw, int)}
    if plugin.common_settings.local_exec:
        return Site(cores=options.cores or options.jobs, threads=threads)
    return Site(
        executor=plugin.name,
        plugin_settings=plugin.get_settings(options),
        cores=options.cores,
        default_resources=_as_typed(options.default_resources or {}),
        resources={rule: _as_typed(own) for rule, own in options.set_resources.items()},
        threads=threads,
    )


def _as_typed(resources: Any) -> dict[str, str]:
    return {name: str(resource.raw).strip("'\"") for name, resource in resources.items()}
