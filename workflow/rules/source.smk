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
        library=library,
    script:
        "../scripts/stage.py"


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
        library=library,
    script:
        "../scripts/stage.py"
