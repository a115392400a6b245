"""Find out what only a run of the original shows."""
