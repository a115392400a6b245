"""Say what an error budget bought."""

from __future__ import annotations

from collections.abc import Sequence

from rebatch.tuning.search import Search

GENERATED_ROWS = (
    "Precisions were chosen on generated rows. Errors on real rows can differ, so give recorded "
    "rows as `inputs` if you have them."
)


def describe(searches: Sequence[Search], winner: Search, gain: float | None) -> str:
    """`winner` is the search that the written variant comes from.

    If that variant is lowered, `gain` is its speed over float32 in the final comparison.
    """
    if gain is not None:
        return f"The lower precision is {gain:.2f} times as fast as the best variant in float32."
    lowered = [v for search in searches for plan, v in search.timed.items() if plan.is_lowered]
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
