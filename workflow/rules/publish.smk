checkpoint publish:
    """Copy a verified model into place. As an output, Snakemake would delete the old copy first."""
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
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_stage {log:q} {output:q} {threads}"
