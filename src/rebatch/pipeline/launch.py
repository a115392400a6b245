"""The command of every rule: `launch.py FUNCTION LOG ARGUMENT...` runs a job, and logs its death.

This is run by its path, so that a conda environment gets the controller's rebatch. Snakemake's
`script` would import Snakemake in each job, which takes longer than a small model's stage.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from rebatch.pipeline.preloading import run_job

    sys.exit(run_job(*sys.argv[1:]))
