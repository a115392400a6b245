"""Time the variants of a batched model, then verify and write the fastest one."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rebatch.benchmark.exclusive import own_cpus
from rebatch.benchmark.stepping import Stepper
from rebatch.benchmark.timing import best_times
from rebatch.benchmark.workload import Workload
from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.errors import LoopError, ModelError
from rebatch.files import save
from rebatch.progress import Progress, silent
from rebatch.results import Conversion, Tuned, Tuning, Variant
from rebatch.runtime.session import check_available
from rebatch.sampling.pair import ModelPair
from rebatch.settings import TuneSettings
from rebatch.tuning.variants import VariantPlan, Variants
from rebatch.verification import randomness, verifier
from rebatch.verification.settling import AS_DECLARED, Settled

# Widely spaced sizes come first, so that a short time budget still covers the whole range.
_TILE_SIZES = (16, 4, 1, 64, 8, 2, 32, 128)
# A smaller speedup may be timing noise, so the plain conversion is kept.
_MIN_SPEEDUP = 1.03
# The shares of the time budget that go to the search and to timing the finalists again.
# The rest is left for verification.
_SEARCH_SHARE, _FINAL_SHARE = 0.5, 0.2
_FINALISTS = 3
# Timing the finalists again loads all of them at once, so it is skipped above this total size.
_MAX_FINALIST_BYTES = 1 << 30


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
        search = _VariantSearch(source, Path(scratch, path.name), converting, progress, suspects)
        with own_cpus():
            winner = search.run(target.batch, target.seconds)
        notes = []
        for plan in dict.fromkeys([winner, VariantPlan()]):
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
        variants=[
            Variant(name=str(timed), rows_per_s=target.batch / seconds)
            for timed, seconds in search.seconds.items()
        ],
        notes=notes if plan != winner else [],
        seconds=time.perf_counter() - started,
    )
    return Tuned(conversion=search.conversions[plan], tuning=tuning, verification=verification)


class _VariantSearch:
    """Writes and times one variant after another. `seconds` holds each one's time per call."""

    def __init__(
        self,
        source: Path,
        scratch: Path,
        settings: TuneSettings,
        progress: Progress,
        suspects: Suspects,
    ) -> None:
        self._source, self._scratch = source, scratch
        self._settings, self._progress = settings, progress
        self._variants = Variants(source, settings, suspects)
        self.conversions: dict[VariantPlan, Conversion] = {}
        self.seconds: dict[VariantPlan, float] = {}
        self._is_random = False

    def path(self, plan: VariantPlan) -> Path:
        return self._scratch.parent / str(plan) / self._scratch.name

    def run(self, batch: int, budget: float) -> VariantPlan:
        """Return the fastest variant at this batch size, searching within `budget` seconds."""
        deadline = time.perf_counter() + budget * _SEARCH_SHARE
        self._write(VariantPlan())
        pair = ModelPair.open(self._source, self.path(VariantPlan()), self._settings)
        self._is_random = bool(randomness.random_outputs(pair.model, pinned=False))
        pair.original = self._runnable(self._source, self._scratch.parent)
        workload = Workload.of(pair)
        workload.scenario.check_batch(batch)
        for plan in self._plans(batch):
            if len(self.seconds) > 1 and time.perf_counter() > deadline:
                break
            self._progress(f"timing {plan}")
            try:
                if plan == VariantPlan() or self._write(plan):
                    self._time([plan], workload, batch, rounds=2, seconds=budget / 200)
            except (ModelError, LoopError):
                if plan == VariantPlan():
                    raise
            for slower in self._fastest_first()[_FINALISTS:]:
                if slower != VariantPlan():  # every variant's file has a copy of the weights
                    shutil.rmtree(self.path(slower).parent, ignore_errors=True)
        # The machine's speed drifts, so the best few are timed again side by side.
        finalists = list(dict.fromkeys([*self._fastest_first()[:_FINALISTS], VariantPlan()]))
        size = sum(
            file.stat().st_size for file in self._scratch.parent.rglob("*") if file.is_file()
        )
        if len(finalists) > 1 and size <= _MAX_FINALIST_BYTES:
            self._time(
                finalists,
                workload,
                batch,
                rounds=2,
                seconds=min(budget * _FINAL_SHARE, 400 * self.seconds[VariantPlan()]),
            )
        best = min(finalists, key=self.seconds.__getitem__)
        return (
            best
            if self.seconds[best] * _MIN_SPEEDUP < self.seconds[VariantPlan()]
            else VariantPlan()
        )

    def _runnable(self, path: Path, folder: Path) -> Path:
        """The file or, if it has random draws, a copy in `folder` with seeds of its own.

        Without a seed, some kernels advance a generator that the caller's sessions also use.
        """
        if not self._is_random:
            return path
        return randomness.seed_draws(path, folder / "seeded" / path.name, self._settings.seed)

    def _fastest_first(self) -> list[VariantPlan]:
        return sorted(self.seconds, key=self.seconds.__getitem__)

    def _plans(self, batch: int) -> Iterator[VariantPlan]:
        """Yield the variants to try. Later ones depend on the timings of earlier ones."""
        yield VariantPlan()
        if self._settings.providers == ["cpu"]:
            yield VariantPlan(widened=True)
        widened = VariantPlan(widened=True) in self.seconds
        yield VariantPlan(routed=True, widened=widened)
        routed = self._fastest_first()[0].routed
        yield from (VariantPlan(routed, tile, widened) for tile in _TILE_SIZES if tile < batch)

    def _write(self, plan: VariantPlan) -> bool:
        """Write a variant's file, or return False if the variant does not apply to this model."""
        if (built := self._variants.build(plan)) is None:
            return False
        model, self.conversions[plan] = built
        self.path(plan).parent.mkdir()
        save.write(model, self.path(plan), self._settings.external_data)
        return True

    def _time(
        self, plans: list[VariantPlan], workload: Workload, batch: int, rounds: int, seconds: float
    ) -> None:
        """Record each variant's shortest call, since other load on the machine affects it least."""
        feed, axes = workload.feed(batch), workload.pair.axes
        paths = {plan: self._runnable(self.path(plan), self.path(plan).parent) for plan in plans}
        calls = {
            plan: Stepper(path, self._settings, axes, alone=False).step(feed, batch)
            for plan, path in paths.items()
        }
        self.seconds |= best_times(calls, rounds, seconds)
