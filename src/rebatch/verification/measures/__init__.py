"""The ways in which a check's trials are judged."""
