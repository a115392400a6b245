# A GitHub Actions workflow that checks the config and the models, and plans the jobs.
name: Dry run
on: [push, pull_request]
jobs:
  plan:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint envs/constraints.txt .
      - run: snakemake --dry-run --profile profiles/pbs --config open_models=true
