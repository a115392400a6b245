"""Run the stage that the calling rule is named after."""

import importlib
import sys

sys.path.insert(0, snakemake.params.library)
jobs = importlib.import_module("rebatch.pipeline.jobs")
jobs.run_stage(snakemake.rule, snakemake.output[0], snakemake.threads)
