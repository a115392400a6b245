"""Measure how far a model's outputs are from its predecessor's."""

from rebatch.verification.drift import measure_drift

__all__ = ["measure_drift"]
