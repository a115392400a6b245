"""Build the variant that was kept for another model with the same graph, without timing any."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from rebatch.discovery.single_rows import open_pair
from rebatch.engine.suspects import NO_SUSPECTS
from rebatch.engine.transform import Transform
from rebatch.errors import LoopError, ModelError
from rebatch.results import Execution, Tuned, Tuning, Variant, VariantPlan
from rebatch.tuning.precision import outcome
from rebatch.tuning.precision.carrying import CarriedForms
from rebatch.tuning.precision.judging import BudgetJudge
from rebatch.tuning.request import Request
from rebatch.tuning.variants import PLAIN, VariantFiles, name_of


def write_planned(tuning: Tuning, request: Request) -> tuple[Tuned, Transform]:
    """As `write_fastest`, but with the plan of `tuning`, or the nearest one that passes.

    The result has no timings.
    """
    started, settings, notes = time.perf_counter(), request.settings, list[str]()
    ways, planned = settings.alternatives, (tuning.execution or Execution()).provider
    last = min(ways, key=lambda way: not settings.choosing(way).provider.in_onnxruntime)

    def attempts() -> Iterator[tuple[_Builder, VariantPlan]]:
        if tuning.plan is None or planned not in ways:
            notes.append("The plan was not stored, or is for a provider that is not allowed.")
        else:
            builder = _Builder(request, planned)
            yield from ((builder, plan) for plan in builder.plans(tuning.plan, tuning, notes))
        yield _Builder(request, last), PLAIN

    for builder, plan in attempts():
        name = name_of(plan, builder.provider, settings)
        is_last = (builder.provider, plan) == (last, PLAIN)
        write = partial(builder.write_within_budget, plan)
        if verification := request.try_variant(name, write, is_last, notes):
            break
    assert verification is not None  # the last attempt is always kept
    if plan.is_lowered and not builder.judge.meter.recorded:
        notes.append(outcome.GENERATED_ROWS)
    own = Tuning(
        batch=settings.target.batch,
        threads=tuning.threads,  # the plan is for these, however many this job has
        kept=name,
        plan=plan,
        retried=request.suspects != NO_SUSPECTS,
        variants=[],
        layers=builder.carried.describe(plan.lowering) if builder.carried else [],
        execution=plan.execution or Execution(provider=builder.provider),
        notes=notes,
        seconds=time.perf_counter() - started,
    )
    conversion = builder.conversions[plan]
    return Tuned(conversion=conversion, tuning=own, verification=verification), builder.plain


def with_timings_of(other: Tuning, own: Tuning) -> Tuning:
    """For two models that kept the same variant. Errors depend on the weights, so none is taken."""
    gains = ("gain_over_plain", "gain_over_float32", "gain_over_providers")
    taken = {field: getattr(other, field) for field in ("providers", "unreliable", *gains)}
    variants = [Variant(name=each.name, rows_per_s=each.rows_per_s) for each in other.variants]
    return own.model_copy(update=taken | {"variants": variants})


class _Builder(VariantFiles):
    """Writes another model's plan, and the safer ones that may have to replace it."""

    carried: CarriedForms | None = None

    @cached_property
    def judge(self) -> BudgetJudge:
        return BudgetJudge(open_pair(self._source, self.write(PLAIN), self.settings), self.folder)

    def plans(self, plan: VariantPlan, tuning: Tuning, notes: list[str]) -> Iterator[VariantPlan]:
        """The plan and then ever safer ones. Each is worked out only if the one before fails."""
        if plan.is_lowered and self.settings.has_budget:
            try:
                yield from self._lowered(plan, tuning)
            except (ModelError, LoopError) as error:
                notes.append(f"The plan's lower precision was passed over. {error}")
        yield from dict.fromkeys([plan.with_arithmetic(PLAIN.arithmetic, self.provider), PLAIN])

    def write_within_budget(self, plan: VariantPlan) -> Path:
        path = self.write(plan)
        if plan.is_lowered and not self.judge.fits(plan, path):
            raise ModelError("It does not stay safely inside the error budget.")
        return path

    def _lowered(self, plan: VariantPlan, tuning: Tuning) -> Iterator[VariantPlan]:
        if not plan.lowering:
            yield plan
            return
        meter = self.judge.meter  # the judge writes the plain conversion, whose states are needed
        self.carried = CarriedForms(plan, tuning.layers, self)
        self.carried.calibrate(meter)
        yield replace(plan, lowering=self.carried.choice)
        if fewer := self.carried.fewer(meter):
            yield replace(plan, lowering=fewer)
