# snakemake --profile profiles/pbs
# As it stands this suits a default OpenPBS. docs/cluster.md has an example for each style of site.
executor: pbs
jobs: 100 # queued or running at once
retries: 2 # each doubles the job's memory and walltime; a job that PBS refuses is not retried
latency-wait: 60 # seconds that a job's files may take to show on the submit host
local-cores: 2 # for publishing and the report, which run on the submit host
# Leave `cores` unset: it would cap the threads that a job asks for.

# The value of `qsub -l`. It may use {threads}, {mem_mb}, {mem_gb}, {walltime} and {gpu}.
# {gpu} is empty, or pbs-gpu in a job that needs GPUs.
# pbs-exclusive is added, after a comma, for the rules that set pbs_exclusive below.
#
# OpenPBS and PBS Professional. A required chunk resource, such as :scratch_local=10gb, goes
# before {gpu}.
pbs-resources: "select=1:ncpus={threads}:mem={mem_mb}mb{gpu},walltime={walltime}"
pbs-gpu: ":ngpus={gpus}"
pbs-exclusive: "place=excl"
#
# Sites without `select`. PBS refuses `place` beside ncpus=, so no job takes a whole node.
# pbs-resources: "ncpus={threads},mem={mem_gb}gb{gpu},walltime={walltime},jobfs=10gb"
# pbs-gpu: ",ngpus={gpus}"
# pbs-exclusive: ""
#
# Torque.
# pbs-resources: "nodes=1:ppn={threads}{gpu},mem={mem_gb}gb,walltime={walltime}"
# pbs-gpu: ":gpus={gpus}"
# pbs-exclusive: "naccesspolicy=singlejob"

# pbs-project: "PROJECT"
# pbs-project-flag: "-P" # -A unless set
# pbs-queue: workq # the server's default unless set
# pbs-gpu-queue: gpu # for jobs that need GPUs
# pbs-extra: "-l filesystems=home:eagle -m n" # more qsub arguments

# Commands that each job runs first. One that fails ends the job. Keep this a list: in a plain
# string Snakemake would expand $VARIABLES on the submit host.
# pbs-prologue:
#   - module load cuda

pbs-poll-seconds: 15 # one qstat covers all jobs
pbs-timeout-seconds: 120 # a qsub, qstat or qdel that takes longer counts as an outage

# Resources by rule. The rules are source, convert, tune, reuse_plan, optimize, verify, drift,
# benchmark, reuse_timings and time_in_turn, and for `rebatch apply` prepare and shard.
# Other jobs on a node disturb timings, so the rules
# that measure ask for a whole node. Set 0 to wait less in the queue.
set-resources:
  tune:
    pbs_exclusive: 1
  benchmark:
    pbs_exclusive: 1
    # pbs_queue: bench
  time_in_turn:
    pbs_exclusive: 1
    # pbs_queue: bench
