"""Run a batched file as a torch module. Importing these modules imports torch."""
