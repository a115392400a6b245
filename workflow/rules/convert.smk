rule convert:
    """Give the model a dynamic batch."""
    input:
        RUN.inputs("convert"),
    output:
        RUN.record("convert"),
    log:
        RUN.log("convert"),
    conda:
        ENVIRONMENT
    threads: 1
    resources:
        mem_mb=RUN.memory("convert"),
        runtime=RUN.minutes("convert"),
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"
