"""Hold a batched model against the original, run on each row alone."""
