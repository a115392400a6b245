"""Write the report, and a marker if every model passed."""

import importlib
import sys

sys.path.insert(0, snakemake.params.library)
importlib.import_module("rebatch.pipeline.preloading").run_job("run_report", snakemake.output[0])
