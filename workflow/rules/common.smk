import atexit
import gc
import sys

from rebatch.pipeline import invocation
from rebatch.pipeline.config_layers import as_written
from rebatch.pipeline.session import Run, exit_on_error


def wait(task, rule):
    """Have Snakemake call the current input function again, once this job has finished."""
    getattr(checkpoints, rule).get(key=task.key, version=task.versions[rule])


atexit.register(
    gc.freeze
)  # collecting all that Snakemake has imported would delay its exit
SITE = invocation.site() if workflow.is_main_process else None
with exit_on_error():
    RUN = Run(
        as_written(config, workflow),
        SITE,
        None if workflow.output_settings.dryrun else wait,
    )

if workflow.is_main_process:
    from rebatch.pipeline.watching import Watcher

    WATCHER = Watcher(RUN, SITE, workflow)
    workflow.register_resource("local_gpu", 1)

ENVIRONMENT = "../../envs/gpu.yaml" if RUN.gpus else "../../envs/cpu.yaml"


def launch(wildcards):
    """A function, since Snakemake would read braces in a plain path as wildcards."""
    python = (
        "python" if workflow.deployment_settings.deployment_method else sys.executable
    )
    return [python, "-P", RUN.launcher]


def local_gpu(wildcards):
    """Local jobs take turns on the GPU, so that none disturbs a timing or finds the GPU taken.

    A total for `gpu` would also limit a cluster's jobs, which each get their own. This is a
    function because the executor is not yet known while the Snakefile is read.
    """
    return int(bool(RUN.gpus) and workflow.local_exec)


wildcard_constraints:
    key=r"\w*-[0-9a-f]+",
    version=r"[0-9a-f]+",


onstart:
    with exit_on_error():
        RUN.start()
    if workflow.local_exec and not workflow.deployment_settings.deployment_method:
        RUN.preload()


onsuccess:
    WATCHER.conclude(RUN.finish())


onerror:
    WATCHER.conclude(RUN.finish())
