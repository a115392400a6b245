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
        library=library,
    script:
        "../scripts/stage.py"
