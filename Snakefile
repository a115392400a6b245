from pathlib import Path

from snakemake.utils import min_version

min_version("9.27")


configfile: "config.yaml" if Path("config.yaml").exists() else workflow.source_path("config.yaml")


include: "workflow/rules/common.smk"
include: "workflow/rules/source.smk"
include: "workflow/rules/convert.smk"
include: "workflow/rules/tune.smk"
include: "workflow/rules/optimize.smk"
include: "workflow/rules/verify.smk"
include: "workflow/rules/publish.smk"
include: "workflow/rules/benchmark.smk"
include: "workflow/rules/series.smk"
include: "workflow/rules/report.smk"


rule all:
    default_target: True
    input:
        RUN.marker,
        RUN.reports,
