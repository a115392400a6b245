"""What can be known about one row's graph without running it."""
