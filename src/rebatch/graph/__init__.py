"""Facts about a graph: its shapes, what depends on what, and classes of operators."""
