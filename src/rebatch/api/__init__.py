"""One module for each use case. The command line and the pipeline do their work through these."""
