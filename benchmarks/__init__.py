"""The project's own measurements, on models that it generates. Each is a ratio within one run."""
