"""Copies of the original that expose or disturb its values."""
