"""Check an original before it is converted: for NaN, and for drift from its predecessor."""

from rebatch.verification.drift import measure_drift
from rebatch.verification.health import require_healthy

__all__ = ["measure_drift", "require_healthy"]
