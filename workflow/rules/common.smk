import sys

from rebatch.pipeline import dry_run, preloading, snakemake_internals, starting
from rebatch.pipeline.config_layers import as_written
from rebatch.pipeline.session import Run, exit_on_error


def wait(task, rule):
    """Have Snakemake call the current input function again, once this job has finished."""
    getattr(checkpoints, rule).get(key=task.key, version=task.versions[rule])


snakemake_internals.exit_promptly()
IS_DRY_RUN = snakemake_internals.is_dry_run(workflow)
DEPLOYS = snakemake_internals.deploys_software(workflow)
SITE = (
    snakemake_internals.site() if snakemake_internals.is_controller(workflow) else None
)
IS_LOCAL = SITE is not None and SITE.executor is None
with exit_on_error():
    RUN = Run(as_written(config, workflow), SITE, None if IS_DRY_RUN else wait)
    if IS_DRY_RUN and RUN.config.open_models:
        dry_run.open_models(RUN.plan)

if SITE:
    from rebatch.pipeline.watching import Watcher

    WATCHER = Watcher(RUN)
    starting.as_controller()
    if IS_DRY_RUN and SITE.executor and not SITE.cores:
        snakemake_internals.lift_cap_on_threads(workflow)
if DEPLOYS or not IS_LOCAL:
    preloading.forget()

# Local jobs take turns on the GPU, so that none disturbs a timing or finds the GPU taken. A total
# for `gpu` would also limit a cluster's jobs, which each get their own.
snakemake_internals.set_total(workflow, "local_gpu", 1)
LOCAL_GPU = int(bool(RUN.gpus) and IS_LOCAL)
ENVIRONMENT = "../../envs/gpu.yaml" if RUN.gpus else "../../envs/cpu.yaml"


def launch(wildcards):
    """A function, since Snakemake would read braces in a plain path as wildcards."""
    return ["python" if DEPLOYS else sys.executable, "-P", RUN.launcher]


wildcard_constraints:
    key=r"\w*-[0-9a-f]+",
    version=r"[0-9a-f]+",


onstart:
    with exit_on_error():
        RUN.start()
    if IS_LOCAL and not DEPLOYS:
        RUN.preload()


onsuccess:
    WATCHER.conclude(RUN.finish())


onerror:
    WATCHER.conclude(RUN.finish(), log)
