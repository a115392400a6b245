"""Build the variant that was kept for another model with the same graph, without timing any."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rebatch.discovery.settling import Settled
from rebatch.discovery.single_rows import open_pair
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.errors import LoopError, ModelError
from rebatch.files import save
from rebatch.progress import Progress
from rebatch.results import Conversion, Execution, Tuned, Tuning, Variant, VariantPlan
from rebatch.runtime.session import check_available
from rebatch.settings import TuneSettings
from rebatch.signature.frozen import Frozen
from rebatch.tuning.precision import outcome
from rebatch.tuning.precision.carrying import CarriedForms
from rebatch.tuning.precision.judging import BudgetJudge
from rebatch.tuning.tuner import with_tuned_batch
from rebatch.tuning.variants import PLAIN, Variants, name_of
from rebatch.verification import verifier


def write_planned(
    tuning: Tuning,
    source: Path,
    path: Path,
    settings: TuneSettings,
    settled: Settled,
    suspects: Suspects,
    explain: Callable[[Conversion, Transform, Suspects], None],
    save_rows: Path | None,
    progress: Progress,
) -> Tuned:
    """As `write_fastest`, but with the plan of `tuning`, or the nearest one that passes.

    The result has no timings.
    """
    assert settings.tune is not None
    check_available(settings)
    started, notes = time.perf_counter(), list[str]()
    ways, planned = settings.alternatives, (tuning.execution or Execution()).provider
    last = min(ways, key=lambda way: not settings.choosing(way).provider.in_onnxruntime)
    with tempfile.TemporaryDirectory(prefix=".tuning-", dir=path.parent) as scratch:

        def builder_on(provider: str) -> _Builder:
            chosen = settled.applied_to(settings).choosing(provider)
            file = Path(scratch, provider, path.name)
            return _Builder(source, file, chosen, suspects, settled.frozen)

        def attempts() -> Iterator[tuple[_Builder, VariantPlan]]:
            if tuning.plan is None or planned not in ways:
                notes.append("The plan was not stored, or is for a provider that is not allowed.")
            else:
                builder = builder_on(planned)
                yield from ((builder, plan) for plan in builder.plans(tuning.plan, tuning, notes))
            yield builder_on(last), PLAIN

        for builder, plan in attempts():
            name = name_of(plan, builder.provider, settings)
            is_last = (builder.provider, plan) == (last, PLAIN)
            progress(f"verifying {name}")
            try:
                file, conversion = builder.write(plan)
                if plan.is_lowered and not builder.judge.fits(plan, file):
                    raise ModelError("It does not stay safely inside the error budget.")
                save.copy(file, path)
                verification = verifier.run(source, path, with_tuned_batch(settings), save_rows)
            except (ModelError, LoopError) as error:
                if is_last:
                    raise
                notes.append(f"The variant '{name}' was passed over. {error}")
                continue
            if verification.mismatch is None or is_last:
                break
            cause = verification.mismatch.cause
            notes.append(f"The variant '{name}' failed verification: {cause}.")
        if plan.is_lowered and not builder.judge.meter.recorded:
            notes.append(outcome.GENERATED_ROWS)
    own = Tuning(
        batch=settings.tune.batch,
        threads=tuning.threads,  # the plan is for these, however many this job has
        kept=name,
        plan=plan,
        retried=suspects != NO_SUSPECTS,
        variants=[],
        layers=builder.carried.describe(plan.lowering) if builder.carried else [],
        execution=plan.execution or Execution(provider=builder.provider),
        notes=notes,
        seconds=time.perf_counter() - started,
    )
    explain(conversion, builder.variants.plain, suspects)
    return Tuned(conversion=conversion, tuning=own, verification=verification)


def with_timings_of(other: Tuning, own: Tuning) -> Tuning:
    """For two models that kept the same variant. Errors depend on the weights, so none is taken."""
    gains = ("gain_over_plain", "gain_over_float32", "gain_over_providers")
    taken = {field: getattr(other, field) for field in ("providers", "unreliable", *gains)}
    variants = [Variant(name=each.name, rows_per_s=each.rows_per_s) for each in other.variants]
    return own.model_copy(update=taken | {"variants": variants})


class _Builder:
    """Writes variants for one provider, into the folder of `scratch` and under its name."""

    def __init__(
        self,
        source: Path,
        scratch: Path,
        settings: TuneSettings,
        suspects: Suspects,
        frozen: Frozen | None,
    ) -> None:
        assert settings.tune is not None
        self._source, self._settings = source, settings
        self._folder, self._name = scratch.parent, scratch.name
        self._folder.mkdir(exist_ok=True)
        (self.provider,) = settings.alternatives
        self.variants = Variants(
            source, settings, suspects, self.provider, frozen, settings.tune.shares
        )
        self.carried: CarriedForms | None = None
        self._written: dict[VariantPlan, tuple[Path, Conversion]] = {}

    @cached_property
    def judge(self) -> BudgetJudge:
        pair = open_pair(self._source, self.write(PLAIN)[0], self._settings)
        return BudgetJudge(pair, self._folder)

    def plans(self, plan: VariantPlan, tuning: Tuning, notes: list[str]) -> Iterator[VariantPlan]:
        """The plan and then ever safer ones. Each is worked out only if the one before fails."""
        if plan.is_lowered and self._settings.has_budget:
            try:
                yield from self._lowered(plan, tuning)
            except (ModelError, LoopError) as error:
                notes.append(f"The plan's lower precision was passed over. {error}")
        yield from dict.fromkeys([plan.with_arithmetic(PLAIN.arithmetic, self.provider), PLAIN])

    def write(self, plan: VariantPlan) -> tuple[Path, Conversion]:
        if plan not in self._written:
            if (built := self.variants.build(plan)) is None:
                raise ModelError("It does not apply to this model.")
            path = Path(tempfile.mkdtemp(dir=self._folder), self._name)
            save.write(built[0], path, self._settings.external_data)
            self._written[plan] = path, built[1]
        return self._written[plan]

    def _lowered(self, plan: VariantPlan, tuning: Tuning) -> Iterator[VariantPlan]:
        if not plan.lowering:
            yield plan
            return
        state, meter = self.write(PLAIN)[1].state, self.judge.meter
        self.carried = CarriedForms(plan, tuning.layers, self.variants, state)
        self.carried.calibrate(meter, self._folder)
        yield replace(plan, lowering=self.carried.choice)
        if fewer := self.carried.fewer(meter, self._settings, self._folder):
            yield replace(plan, lowering=fewer)
