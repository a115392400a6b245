"""Say what an error budget bought."""

from __future__ import annotations

from collections.abc import Sequence

from rebatch.tuning.search import Search
from rebatch.tuning.variants import VariantPlan


def describe(searches: Sequence[Search], winner: Search, kept: VariantPlan) -> str:
    """`kept` is the variant that was written, and `winner` the search that it comes from."""
    variants = [pair for search in searches for pair in search.timed.items()]
    if kept.is_lowered:
        exact = max(variant.rows_per_s for plan, variant in variants if not plan.is_lowered)
        gain = winner.timed[kept].rows_per_s / exact
        return f"The lower precision is {gain:.2f} times as fast as the best variant in float32."
    lowered = [variant for plan, variant in variants if plan.is_lowered]
    reasons = sorted({layer.reason or "" for layer in winner.layers.get((), [])})
    if any(variant.within_budget for variant in lowered):
        why = (
            "no lower precision inside the error budget was clearly faster and passed verification"
        )
    elif lowered:
        why = "no lower precision meets the error budget"
    elif reasons:
        why = f"no layer could spend the error budget ({'; or '.join(reasons)})"
    else:
        why = "it has no lower precision on this provider that the error budget allows"
    return f"The model was kept in float32, because {why}."
