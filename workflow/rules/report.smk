rule report:
    """Write the report if every model passed. Otherwise fail, and `onerror` writes the report."""
    input:
        *RUN.final_records,
    output:
        marker=RUN.marker,
        reports=RUN.reports,
    log:
        RUN.report_log,
    retries: 0  # a cluster profile's retries cannot change the verdict
    localrule: True
    conda:
        ENVIRONMENT
    params:
        launch=launch,
    shell:
        "{params.launch:q} rebatch.pipeline.jobs:run_report {log:q} {output.marker:q}"
