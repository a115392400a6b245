rule verify:
    """Compare every row of a batch with the original, run on that row alone."""
    input:
        RUN.inputs("verify"),
    output:
        RUN.record("verify"),
    log:
        RUN.log("verify"),
    conda:
        ENVIRONMENT
    threads: RUN.config.threads
    resources:
        mem_mb=RUN.memory("verify"),
        runtime=RUN.minutes("verify"),
        gpu=RUN.gpus,
        local_gpu=LOCAL_GPU,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"
