"""Run the stage that the calling rule is named after."""

import importlib
import sys

sys.path.insert(0, snakemake.params.library)
preloading = importlib.import_module("rebatch.pipeline.preloading")
preloading.run_job("run_stage", snakemake.rule, snakemake.output[0], snakemake.threads)
