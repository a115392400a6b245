rule optimize:
    """Simplify the graph, and save the graph that onnxruntime optimises it to."""
    input:
        RUN.inputs("optimize"),
    output:
        RUN.record("optimize"),
    log:
        RUN.log("optimize"),
    conda:
        ENVIRONMENT
    threads: RUN.config.threads
    resources:
        mem_mb=RUN.memory("optimize"),
        runtime=RUN.minutes("optimize"),
        gpu=RUN.gpus,
        local_gpu=LOCAL_GPU,
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"
