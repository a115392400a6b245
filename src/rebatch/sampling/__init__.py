"""Generate rows that a model accepts, for verification, tuning and the benchmark."""
