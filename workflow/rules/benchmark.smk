checkpoint benchmark:
    """Time each batch size, and compare it with calling the original once per row."""
    input:
        RUN.inputs("benchmark"),
        ancient(RUN.roster("benchmark")),
    output:
        RUN.record("benchmark"),
    log:
        RUN.log("benchmark"),
    conda:
        ENVIRONMENT
    threads: RUN.config.threads
    resources:
        mem_mb=RUN.memory("benchmark"),
        runtime=RUN.minutes("benchmark"),
        gpu=RUN.gpus,
        local_gpu=local_gpu,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {rule} {output:q} {threads}"


checkpoint chain:
    """Time a checkpoint's models in turn. Profiles refer to this rule by its name."""
    input:
        RUN.inputs("chain"),
    output:
        RUN.record("chain"),
    log:
        RUN.log("chain"),
    conda:
        ENVIRONMENT
    threads: RUN.config.threads
    resources:
        mem_mb=RUN.memory("chain"),
        runtime=RUN.minutes("chain"),
        gpu=RUN.gpus,
        local_gpu=local_gpu,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {rule} {output:q} {threads}"
