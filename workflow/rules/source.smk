rule source:
    """Make a checkpoint's ONNX file: export it from PyTorch, chain it, or build the demo."""
    input:
        RUN.inputs("source"),
    output:
        RUN.record("source"),
    log:
        RUN.log("source"),
    conda:
        ENVIRONMENT
    threads: 1
    resources:
        mem_mb=RUN.memory("source"),
        runtime=RUN.minutes("source"),
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"


rule fetch:
    """Download from the hub on the submit host, since compute nodes are often offline."""
    input:
        RUN.inputs("fetch"),
    output:
        RUN.record("fetch"),
    log:
        RUN.log("fetch"),
    localrule: True
    conda:
        ENVIRONMENT
    threads: 1
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"
