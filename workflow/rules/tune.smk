checkpoint tune:
    """Time variants of the batched model, and keep the fastest."""
    input:
        RUN.inputs("tune"),
        ancient(RUN.roster("tune")),
    output:
        RUN.record("tune"),
    log:
        RUN.log("tune"),
    conda:
        ENVIRONMENT
    threads: RUN.config.threads
    resources:
        mem_mb=RUN.memory("tune"),
        runtime=RUN.minutes("tune"),
        gpu=RUN.gpus,
        local_gpu=LOCAL_GPU,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"
