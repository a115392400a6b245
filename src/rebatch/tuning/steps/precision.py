"""Under an error budget, try lower precisions: the provider's own, and a form for each layer."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rebatch.errors import ModelError
from rebatch.results import Variant, VariantPlan
from rebatch.transforms.precision import HALF_FORMS, Choice, Form
from rebatch.tuning.precision import outcome
from rebatch.tuning.precision.judging import BudgetJudge
from rebatch.tuning.precision.survey import Survey
from rebatch.tuning.search import Search
from rebatch.tuning.steps.rewrites import best_for_loops
from rebatch.tuning.variants import PLAIN

_MOST_SAFER_MIXES = 2
_ROOMY = 0.6  # the fraction of the budget below which other rows will hardly exceed it


def lower(search: Search) -> Iterator[VariantPlan]:
    if not search.settings.has_budget:
        return
    with search.unhurried():
        search.progress("drawing rows for the error budget")
        pair = replace(search.workload.pair, original=search.one_row_source)
        judge = BudgetJudge(pair, search.folder)
        search.judges.append(judge)
        for plan, variant in search.timed.items():  # all in float32, so none needs its file
            judge(plan, search.variants.path(plan), variant)
        if not judge.meter.recorded:
            search.notes.append(outcome.GENERATED_ROWS)
        provider = search.settings.provider
        base = best_for_loops(search)
        if provider.forms:
            try:
                yield from _by_layer(search, base, provider.forms, judge)
            except ModelError as error:
                search.notes.append(f"Its layers could not be measured one by one. {error}")
        if judge.forbids_flips:
            return
        for own in provider.precisions:
            for plan in dict.fromkeys([search.best, base]):
                yield plan.with_arithmetic((plan.lowering, own), provider.name)


def cross_check(search: Search) -> Iterator[VariantPlan]:
    """Tiles and shares were chosen for one precision, and may suit the others as well.

    So a lower precision wins only against float32 that is run in the same way.
    """
    if lowered := [plan for plan in search.ranking() if plan.is_lowered]:
        with search.unhurried():
            other = PLAIN if search.best.is_lowered else lowered[0]
            yield search.best.with_arithmetic(other.arithmetic, search.variants.provider)


def _by_layer(
    search: Search, base: VariantPlan, forms: tuple[Form, ...], judge: BudgetJudge
) -> Iterator[VariantPlan]:
    with tempfile.TemporaryDirectory(dir=search.folder) as folder:
        survey = Survey(search, search.variants.one_row(base.widened), forms, judge, Path(folder))
        search.layers[()] = survey.describe(())
        for choice in _choices(search, base, survey, forms):
            if choice:
                search.layers[choice] = survey.describe(choice)
                yield replace(base, lowering=choice)


def _choices(
    search: Search, base: VariantPlan, survey: Survey, forms: tuple[Form, ...]
) -> Iterator[Choice]:
    """Each choice is timed and judged before the next is made."""
    # Neighbours in 16 bits need no casts between them, which timing them apart does not show.
    for form in (form for form in forms if form in HALF_FORMS):
        yield tuple((layer.name, form) for layer in survey.lowerable if form in layer.forms)
    yield (choice := survey.fastest())
    if replace(base, lowering=choice) not in search.ranking():
        yield (choice := survey.within_budget())
    # A safer mix is the reserve in case the winner fails on the verification's rows.
    for _ in range(_MOST_SAFER_MIXES):
        admitted = {plan.lowering for plan in search.ranking() if plan.lowering}
        variant = search.timed.get(replace(base, lowering=choice))
        if not choice or len(admitted) > 1 or (variant and _has_room(search, variant)):
            return
        yield (choice := survey.within_budget(safer_than=choice))


def _has_room(search: Search, variant: Variant) -> bool:
    """Whether it uses so little of the budget that it needs no reserve."""
    settings = search.settings
    parts = ((variant.error, settings.max_error), (variant.flips, settings.max_flips))
    return bool(variant.within_budget) and all(
        (used or 0) <= _ROOMY * most for used, most in parts if most
    )
