rule benchmark:
    """Time the batch sizes beside a per-row loop over the original."""
    input:
        RUN.inputs("benchmark"),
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
    params:
        library=library,
    script:
        "../scripts/stage.py"


rule chain:
    """Time a checkpoint's models run one after another."""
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
    params:
        library=library,
    script:
        "../scripts/stage.py"
