# The workflow of `rebatch apply`, which runs it in a folder that holds plan.json.
import functools
import sys
from pathlib import Path

from rebatch.pipeline import launch, preloading, snakemake_internals, starting
from rebatch.pipeline.applying.plan import Plan

PLAN = Plan.model_validate_json(Path("plan.json").read_bytes())
prepared = functools.cache(PLAN.prepared)
snakemake_internals.exit_promptly()
if snakemake_internals.is_controller(workflow):
    starting.as_controller()
else:
    preloading.forget()


def command(wildcards):
    """A function, since Snakemake would read braces in a plain path as wildcards."""
    return [sys.executable, "-P", launch.__file__]


def shards(wildcards):
    checkpoints.prepare.get()
    count = len(prepared().cuts) - 1 if prepared() else 0
    return expand("shards/{number}.done", number=range(count))


@functools.cache
def shard_minutes(attempt):
    return PLAN.minutes(prepared(), attempt)


rule all:
    default_target: True
    input:
        shards,


checkpoint prepare:
    """Convert an original, try the model on a sample of the data, and cut the shards."""
    output:
        "prepared.done",
    log:
        "prepare.log",
    threads: PLAN.prepare_threads
    resources:
        mem_mb=lambda wildcards, attempt: PLAN.memory_mib(attempt),
        runtime=lambda wildcards, attempt: PLAN.minutes(None, attempt),
        gpu=PLAN.gpus,
    params:
        command=command,
    shell:
        "{params.command:q} rebatch.pipeline.applying.jobs:prepare {log} {output} {threads}"


rule shard:
    """Run the model over a range of rows, and write their results as one file."""
    output:
        "shards/{number}.done",
    log:
        "shards/{number}.log",
    # Jobs on this machine take turns on its GPU.
    threads: workflow.cores if PLAN.gpus and PLAN.slots else PLAN.shard_threads
    resources:
        mem_mb=lambda wildcards, attempt: PLAN.memory_mib(attempt),
        runtime=lambda wildcards, attempt: shard_minutes(attempt),
        gpu=PLAN.gpus,
    params:
        command=command,
    shell:
        "{params.command:q} rebatch.pipeline.applying.jobs:run_shard {log} {output} {threads}"
