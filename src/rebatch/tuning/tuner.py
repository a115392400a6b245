"""Time the variants of a batched model, then verify and write the fastest one."""

from __future__ import annotations

import time

from rebatch.benchmark import contention, doubts
from rebatch.benchmark.exclusive import own_cpus
from rebatch.engine.suspects import NO_SUSPECTS
from rebatch.engine.transform import Transform
from rebatch.results import Execution, Timing, Tuned, Tuning
from rebatch.tuning.confirming import Final, Gains
from rebatch.tuning.precision import outcome
from rebatch.tuning.providers import Contest
from rebatch.tuning.request import Request
from rebatch.tuning.steps import STEPS
from rebatch.tuning.variants import PLAIN

_FINAL_PART = 0.15  # of the time budget, for the final comparison


def write_fastest(request: Request) -> tuple[Tuned, Transform]:
    """Write the fastest variant that passes verification, or else the plain conversion.

    The analysed original is returned too, so that the conversion can be explained.
    """
    started, settings, target = time.perf_counter(), request.settings, request.settings.target
    with own_cpus():
        before = contention.read()
        contest = Contest(request, STEPS)
        searching = Timing(waiting=contention.waiting_fraction(before, contention.read()))
    candidates = contest.candidates()
    plain = [candidate for candidate in candidates if candidate.plan == PLAIN]
    last_resort = min(plain, key=lambda each: not each.search.settings.provider.in_onnxruntime)
    final, failures = Final(candidates, target.seconds * _FINAL_PART), list[str]()
    for kept in final:
        is_last = kept == last_resort
        if verification := request.try_variant(kept.variant.name, kept.file, is_last, failures):
            break
    assert verification is not None  # `final` never refuses a plain conversion
    if not verification.passed:  # the conversion itself is at fault, and not those variants
        failures.clear()
    notes, gains = [*contest.notes, *final.notes, *failures], final.gains.get(kept, Gains())
    disturbed = doubts.busy_reason(searching, "the search") if doubts.busy(searching) else None
    if settings.has_budget:
        notes.append(outcome.describe(contest.searches, kept.search, gains.over_float32))
    tuning = Tuning(
        batch=target.batch,
        threads=settings.granted_threads,
        kept=kept.variant.name,
        plan=kept.plan,
        retried=request.suspects != NO_SUSPECTS,
        variants=contest.variants,
        execution=kept.plan.execution or Execution(provider=kept.provider),
        providers=contest.speeds | gains.speeds,
        gain_over_plain=gains.over_plain,
        gain_over_float32=gains.over_float32,
        gain_over_providers=gains.over_providers,
        unreliable=final.unreliable or disturbed,
        layers=kept.search.layers.get(kept.plan.lowering, []),
        notes=notes,
        seconds=time.perf_counter() - started,
    )
    variants = kept.search.variants
    conversion = variants.conversions[kept.plan]
    return Tuned(conversion=conversion, tuning=tuning, verification=verification), variants.plain
