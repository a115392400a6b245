"""Time the variants of a batched model, then verify and write the fastest one."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

from rebatch.benchmark.exclusive import own_cpus
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.files import save
from rebatch.progress import Progress, silent
from rebatch.results import Tuned, Tuning
from rebatch.runtime.session import check_available
from rebatch.settings import TuneSettings
from rebatch.tuning.search import Search
from rebatch.tuning.steps import STEPS
from rebatch.tuning.variants import PLAIN
from rebatch.verification import verifier
from rebatch.verification.settling import AS_DECLARED, Settled


def write_fastest(
    source: Path,
    path: Path,
    settings: TuneSettings,
    save_rows: Path | None = None,
    progress: Progress = silent,
    suspects: Suspects = NO_SUSPECTS,
    settled: Settled = AS_DECLARED,
) -> Tuned:
    """Write the fastest variant to `path`, or the plain conversion if that fails verification."""
    assert settings.tune is not None
    check_available(settings)
    started, target = time.perf_counter(), settings.tune
    verify_settings = settings.part(
        TuneSettings, batch_sizes=[*(settings.batch_sizes or ()), target.batch]
    )
    with tempfile.TemporaryDirectory(prefix=".tuning-", dir=path.parent) as scratch:
        converting = settled.applied_to(settings)  # the verifier finds the axes for itself
        with own_cpus():
            search = Search(source, Path(scratch, path.name), converting, progress, suspects)
            winner = search.run(STEPS)
        notes = []
        for plan in dict.fromkeys([winner, PLAIN]):
            progress(f"verifying {plan}")
            save.copy(search.path(plan), path)
            verification = verifier.run(source, path, verify_settings, save_rows)
            if verification.mismatch is None:
                break
            notes.append(
                f"The variant '{plan}' failed verification: {verification.mismatch.cause}."
            )
    tuning = Tuning(
        batch=target.batch,
        threads=settings.granted_threads,
        kept=str(plan),
        variants=list(search.timed.values()),
        execution=plan.execution,
        notes=[*search.notes, *(notes if plan != winner else [])],
        seconds=time.perf_counter() - started,
    )
    return Tuned(conversion=search.conversions[plan], tuning=tuning, verification=verification)
