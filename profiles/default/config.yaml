# Snakemake applies this profile to every run of the workflow, beside the one named by --profile.

# rebatch's logger plugin shows progress by model, and ends with a table.
logger: rebatch
# If one model's job is killed, the other models go on.
keep-going: true
# Records are written whole or not at all, so none is incomplete. rebatch locks the output folder
# itself, with a lock that a killed controller does not leave behind.
ignore-incomplete: true
nolock: true
# A record's path changes with all that it depends on, so Snakemake's own triggers add nothing.
rerun-triggers: [mtime]
# A solver would take CPU time from the jobs that are being timed.
scheduler: greedy

# A plain `snakemake` uses this machine's cores. With a scheduler that would cap each job's request.
__use_yte__: true
__definitions__:
  - import os, sys
  - chose_executor = any(a.startswith(("--prof", "--exec", "--jobs", "-e", "-j")) for a in sys.argv)
?if not chose_executor and "SNAKEMAKE_PROFILE" not in os.environ:
  cores: all
