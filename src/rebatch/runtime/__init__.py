"""Sessions and providers: all that runs a model."""
