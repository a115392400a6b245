"""Time the variants, verify the winner, and keep it."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rebatch.benchmark.exclusive import own_cpus
from rebatch.benchmark.timing import best_times
from rebatch.benchmark.workload import Workload
from rebatch.errors import LoopError, ModelError
from rebatch.files import save
from rebatch.progress import Progress, silent
from rebatch.results import Conversion, Tuned, Tuning, Variant
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import Session, check_available
from rebatch.sampling.pair import ModelPair
from rebatch.settings import TuneSettings
from rebatch.tuning.variants import VariantPlan, Variants
from rebatch.verification import verifier

# Coarse sizes first, so that a short budget still sees the whole range.
_TILES = (16, 4, 1, 64, 8, 2, 32, 128)
_WORTH_IT = 1.03  # a plain graph is kept unless a variant beats it by more than noise
_SEARCH_SHARE, _FINAL_SHARE = 0.5, 0.2  # of the budget; the rest is for verification
_FINALISTS = 3
_HELD_TOGETHER_BYTES = 1 << 30


def write_fastest(
    source: Path,
    path: Path,
    settings: TuneSettings,
    save_rows: Path | None = None,
    progress: Progress = silent,
) -> Tuned:
    """Write the winner to `path`, or the plain conversion if the winner fails verification."""
    assert settings.tune is not None
    check_available(settings)
    started, target = time.perf_counter(), settings.tune
    checked = settings.part(TuneSettings, batch_sizes=[*(settings.batch_sizes or ()), target.batch])
    with tempfile.TemporaryDirectory(prefix=".tuning-", dir=path.parent) as scratch:
        race = _Race(source, Path(scratch, path.name), settings, progress)
        with own_cpus():
            winner = race.run(target.batch, target.seconds)
        notes = []
        for plan in dict.fromkeys([winner, VariantPlan()]):
            progress(f"verifying {plan}")
            save.copy(race.path(plan), path)
            verification = verifier.run(source, path, checked, save_rows)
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
            Variant(name=str(f), rows_per_s=target.batch / s) for f, s in race.seconds.items()
        ],
        notes=notes if plan != winner else [],
        seconds=time.perf_counter() - started,
    )
    return Tuned(conversion=race.conversions[plan], tuning=tuning, verification=verification)


class _Race:
    def __init__(
        self, source: Path, scratch: Path, settings: TuneSettings, progress: Progress
    ) -> None:
        self._source, self._scratch, self._settings, self._progress = (
            source,
            scratch,
            settings,
            progress,
        )
        self._variants = Variants(source, settings)
        self.conversions: dict[VariantPlan, Conversion] = {}
        self.seconds: dict[VariantPlan, float] = {}

    def path(self, plan: VariantPlan) -> Path:
        return self._scratch.parent / str(plan) / self._scratch.name

    def run(self, batch: int, budget: float) -> VariantPlan:
        end = time.perf_counter() + budget * _SEARCH_SHARE
        self._write(VariantPlan())
        workload = Workload.of(
            ModelPair.open(self._source, self.path(VariantPlan()), self._settings)
        )
        workload.scenario.check_batch(batch)
        feed = workload.feed(batch)
        for plan in self._plans(batch):
            if len(self.seconds) > 1 and time.perf_counter() > end:
                break
            self._progress(f"timing {plan}")
            try:
                if plan == VariantPlan() or self._write(plan):
                    self._time([plan], feed, rounds=2, seconds=budget / 200)
            except (ModelError, LoopError):
                if plan == VariantPlan():
                    raise
            for beaten in self._ranked()[_FINALISTS:]:
                if beaten != VariantPlan():  # each holds a copy of the weights
                    shutil.rmtree(self.path(beaten).parent, ignore_errors=True)
        # The machine's speed drifts, so the best few are timed again side by side.
        finalists = list(dict.fromkeys([*self._ranked()[:_FINALISTS], VariantPlan()]))
        size = sum(
            file.stat().st_size for file in self._scratch.parent.rglob("*") if file.is_file()
        )
        if len(finalists) > 1 and size <= _HELD_TOGETHER_BYTES:
            self._time(
                finalists,
                feed,
                rounds=2,
                seconds=min(budget * _FINAL_SHARE, 400 * self.seconds[VariantPlan()]),
            )
        best = min(finalists, key=self.seconds.__getitem__)
        return (
            best if self.seconds[best] * _WORTH_IT < self.seconds[VariantPlan()] else VariantPlan()
        )

    def _ranked(self) -> list[VariantPlan]:
        return sorted(self.seconds, key=self.seconds.__getitem__)

    def _plans(self, batch: int) -> Iterator[VariantPlan]:
        yield VariantPlan()
        if self._settings.providers == ["cpu"]:
            yield VariantPlan(widened=True)
        widened = VariantPlan(widened=True) in self.seconds
        yield VariantPlan(routed=True, widened=widened)
        routed = self._ranked()[0].routed
        yield from (VariantPlan(routed, tile, widened) for tile in _TILES if tile < batch)

    def _write(self, plan: VariantPlan) -> bool:
        if (built := self._variants.build(plan)) is None:
            return False
        model, self.conversions[plan] = built
        self.path(plan).parent.mkdir()
        save.write(model, self.path(plan), self._settings.external_data)
        return True

    def _time(self, plans: list[VariantPlan], feed: Row, rounds: int, seconds: float) -> None:
        """Keep each plan's best time, which a busy machine disturbs least."""
        sessions = {plan: Session(self.path(plan), self._settings) for plan in plans}
        for session in sessions.values():
            session.run(feed)
        calls = {plan: session.bind(feed) for plan, session in sessions.items()}
        self.seconds |= best_times(calls, rounds, seconds)
