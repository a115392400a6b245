"""Try running the batch a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rebatch.tuning.search import Search
from rebatch.tuning.steps.rewrites import best_for_loops
from rebatch.tuning.variants import VariantPlan

# Widely spaced sizes come first, so that a short time budget still covers the whole range.
_SIZES = (16, 4, 1, 64, 8, 2, 32, 128)


def sizes(search: Search) -> Iterator[VariantPlan]:
    base = best_for_loops(search)
    return (replace(base, tile=size) for size in _SIZES if size < search.batch)
