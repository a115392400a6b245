"""Measure a batched model's speed and memory."""
