"""The batching transform. A graph is a function of one row; this maps it over a batch."""
