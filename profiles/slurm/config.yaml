# snakemake --profile profiles/slurm
# Needs the official plugin: pip install ".[slurm]". See docs/cluster.md.
executor: slurm
jobs: 100 # queued or running at once
retries: 2 # each doubles the job's memory and walltime
latency-wait: 60 # seconds that a job's files may take to show on the submit host
local-cores: 2 # for publishing and the report, which run on the submit host
# Leave `cores` unset: it would cap the threads that a job asks for.

# slurm-status-command: squeue # where the site has no accounting, and so no sacct

# default-resources:
#   slurm_account: PROJECT
#   slurm_partition: compute

# Resources by rule. The rules are source, convert, tune, reuse_plan, optimize, verify, drift,
# benchmark, reuse_timings and time_in_turn, and for `rebatch apply` prepare and shard.
# Other jobs on a node disturb timings, so the rules
# that measure ask for a whole node.
set-resources:
  tune:
    slurm_extra: "'--exclusive'"
  benchmark:
    slurm_extra: "'--exclusive'"
    # slurm_partition: bench
  time_in_turn:
    slurm_extra: "'--exclusive'"
    # slurm_partition: bench
