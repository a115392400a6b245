"""Rewrites that take a graph and give a graph, other than batching itself."""
