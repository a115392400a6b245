rule publish:
    """Copy a verified model into place. It is no output, since Snakemake deletes those first."""
    input:
        RUN.inputs("publish"),
    output:
        RUN.record("publish"),
    log:
        RUN.log("publish"),
    localrule: True
    conda:
        ENVIRONMENT
    threads: 1
    params:
        library=library,
    script:
        "../scripts/stage.py"
