"""`rebatch apply`: run a model over a data set, with a Snakemake job for each shard."""
