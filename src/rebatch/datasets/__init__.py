"""Read the rows of a data set, run them, and write their results. This needs pyarrow."""
