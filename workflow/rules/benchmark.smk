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
        local_gpu=LOCAL_GPU,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"


checkpoint time_in_turn:
    """Time a checkpoint's models one after another, as one call."""
    input:
        RUN.inputs("time_in_turn"),
    output:
        RUN.record("time_in_turn"),
    log:
        RUN.log("time_in_turn"),
    conda:
        ENVIRONMENT
    threads: RUN.config.threads
    resources:
        mem_mb=RUN.memory("time_in_turn"),
        runtime=RUN.minutes("time_in_turn"),
        gpu=RUN.gpus,
        local_gpu=LOCAL_GPU,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"
