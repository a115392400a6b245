"""Sessions, providers and devices: all that runs a model."""
