"""Check that each row of a batched model equals the original's result for that row alone.

`verifier` runs the table in `checks/`. Each check plans its `trials`, one of the `measures/` judges
them, and the `allowances/` say which differences are only rounding, on evidence from the `probes/`.
"""
