"""Measure what a batch buys."""
