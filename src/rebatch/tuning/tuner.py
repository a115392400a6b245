"""Time the variants of a batched model, then verify and write the fastest one."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from rebatch.benchmark import contention, doubts
from rebatch.benchmark.exclusive import own_cpus
from rebatch.discovery.settling import Settled
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.files import save
from rebatch.progress import Progress
from rebatch.results import Conversion, Execution, Timing, Tuned, Tuning, Verification
from rebatch.runtime.faults import RunError
from rebatch.runtime.session import check_available
from rebatch.settings import TuneSettings
from rebatch.tuning.confirming import Final, Gains
from rebatch.tuning.precision import outcome
from rebatch.tuning.providers import Candidate, Contest
from rebatch.tuning.search import Search
from rebatch.tuning.steps import STEPS
from rebatch.tuning.variants import PLAIN
from rebatch.verification import verifier

_FINAL_PART = 0.15  # of the time budget, for the final comparison


def write_fastest(
    source: Path,
    path: Path,
    settings: TuneSettings,
    settled: Settled,
    suspects: Suspects,
    explain: Callable[[Conversion, Transform, Suspects], None],
    save_rows: Path | None,
    progress: Progress,
) -> Tuned:
    """Write the fastest variant to `path`, or the plain conversion if that fails verification.

    `explain` adds notes to the winner's conversion, and gets the analysed original for that.
    """
    assert settings.tune is not None
    check_available(settings)
    started, target = time.perf_counter(), settings.tune
    with tempfile.TemporaryDirectory(prefix=".tuning-", dir=path.parent) as scratch:
        converting = settled.applied_to(settings)  # the verifier finds the axes for itself

        def start_search(chosen: TuneSettings) -> Search:
            folder = Path(scratch, *chosen.alternatives)
            folder.mkdir()
            return Search(source, folder / path.name, chosen, progress, suspects, settled.frozen)

        with own_cpus():
            before = contention.read()
            contest = Contest(converting, start_search, STEPS)
            searching = Timing(waiting=contention.waiting_fraction(before, contention.read()))
        candidates = contest.candidates()
        final = Final(candidates, target.seconds * _FINAL_PART)
        plain = [candidate for candidate in candidates if candidate.plan == PLAIN]
        kept, verification, failures = _first_verified(
            final,
            min(plain, key=lambda each: not each.search.settings.provider.in_onnxruntime),
            path,
            partial(verifier.run, source, path, with_tuned_batch(settings), save_rows),
            progress,
        )
    notes, gains = [*contest.notes, *final.notes, *failures], final.gains.get(kept, Gains())
    disturbed = doubts.busy_reason(searching, "the search") if doubts.busy(searching) else None
    if settings.has_budget:
        notes.append(outcome.describe(contest.searches, kept.search, gains.over_float32))
    tuning = Tuning(
        batch=target.batch,
        threads=settings.granted_threads,
        kept=kept.variant.name,
        plan=kept.plan,
        retried=suspects != NO_SUSPECTS,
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
    conversion = kept.search.conversions[kept.plan]
    explain(conversion, kept.search.variants.plain, suspects)
    return Tuned(conversion=conversion, tuning=tuning, verification=verification)


def with_tuned_batch(settings: TuneSettings) -> TuneSettings:
    """The settings for verifying a tuned file, which add the size that it is tuned for."""
    assert settings.tune is not None
    sizes = [*(settings.batch_sizes or ()), settings.tune.batch]
    return settings.part(TuneSettings, batch_sizes=sizes)


def _first_verified(
    candidates: Iterable[Candidate],
    last_resort: Candidate,
    path: Path,
    verify: Callable[[], Verification],
    progress: Progress,
) -> tuple[Candidate, Verification, list[str]]:
    """Copy each candidate to `path` until one passes, and say why those before it did not.

    If none passes, `last_resort` is left there.
    """
    failures = []
    for candidate in candidates:
        progress(f"verifying {candidate.variant.name}")
        save.copy(candidate.path, path)
        try:
            verification = verify()
        except RunError as error:
            if candidate == last_resort:
                raise
            failures.append(f"The variant '{candidate.variant.name}' was passed over. {error}")
            continue
        if verification.mismatch is None:
            return candidate, verification, failures
        if candidate == last_resort:  # the conversion itself is at fault
            break
        cause = verification.mismatch.cause
        failures.append(f"The variant '{candidate.variant.name}' failed verification: {cause}.")
    return last_resort, verification, []
