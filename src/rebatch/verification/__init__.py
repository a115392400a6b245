"""Check that each row of a batched model equals the original's result for that row alone.

`verifier` is the entry point. It calls the other modules in this order:

1. `planning` draws rows, runs the original on them and groups them into `trials`. It takes the
   batch sizes from `sweep`, and further trials from `independence` and `rollout`.
2. `checker` runs the batched model on the trials, and `compare` says which rows differ.
3. `judge` accepts a row that differs if `explain` shows that rounding caused the difference. The
   evidence comes from `probe`, `discontinuities` and `flips`.
4. `randomness` tests the distribution of outputs that depend on random draws.
5. `axes` and `outputs` report what was checked. For a failure, `mismatch` writes the message,
   `locate` finds the first node that differs, and `replay` saves the rows.
"""
