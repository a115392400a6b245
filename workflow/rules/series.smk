checkpoint identify:
    """Find the models of an entry that have the same graph. This reads none of their weights."""
    input:
        RUN.inputs("identify"),
    output:
        RUN.record("identify"),
    log:
        RUN.log("identify"),
    localrule: True
    conda:
        ENVIRONMENT
    threads: 1
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"


rule drift:
    """Measure how far the model's outputs are from those of the one before it in its series."""
    input:
        RUN.inputs("drift"),
        ancient(RUN.roster("drift")),
    output:
        RUN.record("drift"),
    log:
        RUN.log("drift"),
    conda:
        ENVIRONMENT
    threads: 1
    resources:
        mem_mb=RUN.memory("drift"),
        runtime=RUN.minutes("drift"),
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"


rule reuse_plan:
    """In place of `tune`: build the variant that was fastest for the model's series."""
    input:
        RUN.inputs("reuse_plan"),
        ancient(RUN.roster("reuse_plan")),
    output:
        RUN.record("reuse_plan"),
    log:
        RUN.log("reuse_plan"),
    conda:
        ENVIRONMENT
    threads: RUN.config.threads
    resources:
        mem_mb=RUN.memory("reuse_plan"),
        runtime=RUN.minutes("reuse_plan"),
        gpu=RUN.gpus,
        local_gpu=LOCAL_GPU,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"


rule reuse_timings:
    """In place of a timing: take that of the series, and verify the sizes that it recommends."""
    input:
        RUN.inputs("reuse_timings"),
        ancient(RUN.roster("reuse_timings")),
    output:
        RUN.record("reuse_timings"),
    log:
        RUN.log("reuse_timings"),
    conda:
        ENVIRONMENT
    threads: RUN.config.threads
    resources:
        mem_mb=RUN.memory("reuse_timings"),
        runtime=RUN.minutes("reuse_timings"),
        gpu=RUN.gpus,
        local_gpu=LOCAL_GPU,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"
