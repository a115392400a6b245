"""Try running the batch a few rows at a time, in a loop inside the graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rebatch.tuning.search import Search
from rebatch.tuning.steps.rewrites import best_for_loops
from rebatch.tuning.steps.shares import execution_of
from rebatch.tuning.variants import VariantPlan

# Widely spaced sizes come first, so that a short time budget still covers the whole range.
_SIZES = (16, 4, 1, 64, 8, 2, 32, 128)


def sizes(search: Search) -> Iterator[VariantPlan]:
    base = best_for_loops(search)
    how = execution_of(search, base)
    if not how.shares:
        yield from (replace(base, tile=size) for size in _SIZES if size < search.batch)
    elif how.tile and how.provider == "cpu":
        # The search for shares has found what fits a core's cache. A loop in the graph saves the
        # calls from Python, and the pool needs a tile for all of its threads together.
        untiled = how.model_copy(update={"tile": None})
        pooled = untiled.model_copy(update={"shares": False})
        yield replace(base, tile=how.tile, execution=untiled)
        yield replace(base, tile=how.tile * search.settings.granted_threads, execution=pooled)
