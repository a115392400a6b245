"""Build variants of a batched model, time them on this machine, and keep the fastest."""
