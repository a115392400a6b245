"""Refuse a model whose weights put NaN into an output of every row."""

from rebatch.verification.health import require_healthy

__all__ = ["require_healthy"]
