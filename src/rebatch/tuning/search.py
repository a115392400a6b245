"""Write, time and judge the variants that the steps of a search propose."""

from __future__ import annotations

import contextlib
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rebatch.benchmark.comparing import Side
from rebatch.benchmark.stepping import Stepper
from rebatch.benchmark.timing import best_times
from rebatch.benchmark.workload import Workload
from rebatch.discovery.single_rows import open_pair
from rebatch.engine.suspects import Suspects
from rebatch.errors import LoopError, ModelError
from rebatch.files import save
from rebatch.graph import draws
from rebatch.progress import Progress
from rebatch.results import Conversion, LayerChoice, Variant, VariantPlan
from rebatch.results.tuning import Arithmetic
from rebatch.settings import TuneSettings
from rebatch.signature.frozen import Frozen
from rebatch.transforms.precision import Choice
from rebatch.tuning.variants import PLAIN, Variants

# A step yields plans that it derives from `search.best`. Each is timed before the step goes on.
Step = Callable[["Search"], Iterator[VariantPlan]]
# A judge says whether the variant in this file may win. It can note its findings in the `Variant`.
Judge = Callable[[VariantPlan, Path, Variant], bool]

# A smaller speedup may be timing noise, so the plain conversion is kept.
MIN_SPEEDUP = 1.03
# The parts of the time budget that go to the search and to timing the finalists again.
# The rest is left for the final comparison and for verification.
_SEARCH_PART, _FINAL_PART = 0.5, 0.2
_CHEAP_PART = 0.02
_FINALISTS, _FINAL_ROUNDS = 3, 3
_CLOSE = 1.4  # a variant that took longer than this many times the best cannot win by a second try


class Search:
    """One search for the fastest variant. Its files go into the folder of `scratch`.

    A step may add to `judges` and `notes`, and work `unhurried` if it limits its time by itself.
    """

    def __init__(
        self,
        source: Path,
        scratch: Path,
        settings: TuneSettings,
        progress: Progress,
        suspects: Suspects,
        frozen: Frozen | None = None,
    ) -> None:
        assert settings.tune is not None
        self.source, self.settings, self.progress = source, settings, progress
        self.batch, self._budget = settings.tune.batch, settings.tune.seconds
        self.deadline = time.perf_counter() + self._budget * _SEARCH_PART
        (provider,) = settings.alternatives
        self.variants = Variants(source, settings, suspects, provider, frozen, settings.tune.shares)
        self.judges: list[Judge] = []
        self.notes: list[str] = []
        self.conversions: dict[VariantPlan, Conversion] = {}
        self.timed: dict[VariantPlan, Variant] = {}
        self.layers: dict[Choice, list[LayerChoice]] = {}  # what each lowering gains and costs
        self._scratch, self.folder = scratch, scratch.parent
        self._folders: dict[VariantPlan, Path] = {}
        self._inadmissible: set[VariantPlan] = set()
        self._costs: dict[VariantPlan, float] = {}  # the seconds that loading and timing took
        self._write(PLAIN)
        pair = open_pair(source, self.path(PLAIN), settings)
        self.is_random = bool(draws.random_outputs(pair.model, pinned=False))
        self.one_row_source = pair.original
        pair.original = self._runnable(pair.original, scratch.parent)
        self.workload = Workload.of(pair)
        self.workload.scenario.check_batch(self.batch)
        self._feed = self.workload.feed(self.batch)

    @property
    def best(self) -> VariantPlan:
        """The fastest variant so far that may win."""
        return self.ranking()[0]

    def ranking(self) -> list[VariantPlan]:
        """The variants that may win, the fastest first."""
        return sorted((p for p in self.timed if p not in self._inadmissible), key=self.seconds)

    def seconds(self, plan: VariantPlan) -> float:
        """The time of one call of a variant that has been timed."""
        return self.batch / self.timed[plan].rows_per_s

    def path(self, plan: VariantPlan) -> Path:
        return self._folders[plan] / self._scratch.name

    def side(self, plan: VariantPlan) -> Side:
        """Load a variant as the runner does by default."""
        path = self._runnable(self.path(plan), self._folders[plan])
        stepper = Stepper(path, self.settings, self.workload.pair.axes, alone=True)
        return Side([stepper.step(self._feed, self.batch)], self.batch)

    def run(self, steps: Sequence[Step]) -> VariantPlan:
        """Time the plain conversion and then what each step proposes. Return the winner."""
        self.progress(f"timing {PLAIN}")
        self._time_first(PLAIN)
        for step in steps:
            for plan in step(self):
                if len(self.timed) > 1 and time.perf_counter() > self.deadline:
                    break
                if plan not in self._folders:
                    self._attempt(plan)
        winner = self._winner()
        exact = self._fastest_of_each_arithmetic()[PLAIN.arithmetic]
        is_worth_an_error = self.seconds(winner) * MIN_SPEEDUP < self.seconds(exact)
        return exact if winner.is_lowered and not is_worth_an_error else winner

    def reserves(self, winner: VariantPlan) -> list[VariantPlan]:
        """What to verify if the winner fails: other precisions, then the plain conversion."""
        others = self._fastest_of_each_arithmetic().values() if winner.is_lowered else ()
        return [*(plan for plan in others if plan.arithmetic != winner.arithmetic), PLAIN]

    @contextlib.contextmanager
    def unhurried(self) -> Iterator[None]:
        """Stop the clock. Afterwards at least half of the search's time is left."""
        left = max(self.deadline - time.perf_counter(), self._budget * _SEARCH_PART / 2)
        self.deadline = math.inf
        try:
            yield
        finally:
            self.deadline = time.perf_counter() + left

    def _attempt(self, plan: VariantPlan) -> None:
        self.progress(f"timing {plan}")
        try:
            if self._write(plan):
                leader = self.best
                self._time_first(plan)
                self._confirm_loss(leader, plan)
                if not all(judge(plan, self.path(plan), self.timed[plan]) for judge in self.judges):
                    self._inadmissible.add(plan)
        except (ModelError, LoopError):
            self._inadmissible.add(plan)
        # Every variant's file has a copy of the weights.
        for loser in self._folders.keys() - self._finalists():
            shutil.rmtree(self._folders[loser], ignore_errors=True)

    def _confirm_loss(self, leader: VariantPlan, challenger: VariantPlan) -> None:
        """Time a beaten leader once more if that is cheap. One stall can spoil a short timing."""
        is_cheap = self._costs[leader] < self._budget * _CHEAP_PART
        if is_cheap and self.seconds(challenger) < self.seconds(leader):
            seconds = min(self.seconds(leader), self._time(leader))
            self.timed[leader].rows_per_s = self.batch / seconds

    def _finalists(self) -> list[VariantPlan]:
        reserves = self._fastest_of_each_arithmetic().values()
        return list(dict.fromkeys([*self.ranking()[:_FINALISTS], *reserves, PLAIN]))

    def _fastest_of_each_arithmetic(self) -> dict[Arithmetic, VariantPlan]:
        fastest: dict[Arithmetic, VariantPlan] = {}
        for plan in self.ranking():
            if self.path(plan).exists():
                fastest.setdefault(plan.arithmetic, plan)
        return fastest

    def _winner(self) -> VariantPlan:
        """Time the close contenders again in turns, as far as the time budget allows.

        The machine's speed drifts, and two loads of one file can differ in speed.
        """
        limit = self.seconds(self.best) * _CLOSE
        close = [plan for plan in self._finalists() if self.seconds(plan) <= limit]
        cost = max(sum(self._costs[plan] for plan in close), 1e-9)
        rounds = min(_FINAL_ROUNDS, int(self._budget * _FINAL_PART / cost)) if close[1:] else 0
        again: dict[VariantPlan, float] = {}
        for plan in close * rounds:
            again[plan] = min(self._time(plan), again.get(plan, math.inf))
        for plan, seconds in again.items():
            self.timed[plan].rows_per_s = self.batch / seconds
        best = min(close, key=self.seconds)
        return best if self.seconds(best) * MIN_SPEEDUP < self.seconds(PLAIN) else PLAIN

    def _runnable(self, path: Path, folder: Path) -> Path:
        """The file or, if it has random draws, a copy in `folder` with seeds of its own.

        Without a seed, some kernels advance a generator that the caller's sessions also use.
        """
        if not self.is_random:
            return path
        return draws.seed_draws(path, folder / "seeded" / path.name, self.settings.seed)

    def _write(self, plan: VariantPlan) -> bool:
        """Write a variant's file, or return False if the variant does not apply to this model."""
        self._folders[plan] = self._scratch.parent / f"variant-{len(self._folders)}"
        if (built := self.variants.build(plan)) is None:
            return False
        model, self.conversions[plan] = built
        self._folders[plan].mkdir()
        save.write(model, self.path(plan), self.settings.external_data)
        return True

    def _time_first(self, plan: VariantPlan) -> None:
        started = time.perf_counter()
        self.timed[plan] = Variant(name=str(plan), rows_per_s=self.batch / self._time(plan))
        self._costs[plan] = time.perf_counter() - started

    def _time(self, plan: VariantPlan) -> float:
        """A variant's shortest call, since other load on the machine affects that least."""
        (call,) = self.side(plan).calls
        return best_times({plan: call}, 2, self._budget / 200)[plan]
