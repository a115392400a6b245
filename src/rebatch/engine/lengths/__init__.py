"""Rewrite one row's graph so that a value such as `cache[: offset + 1]` has one shape for all rows.

The value is held at its full extent, with its length beside it. What lies beyond the length is
arbitrary, so an operator that combines the places of that axis first puts its neutral element
there.
"""
