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
from rebatch.errors import LoopError, ModelError
from rebatch.graph import draws
from rebatch.results import LayerChoice, Variant, VariantPlan
from rebatch.results.tuning import Arithmetic
from rebatch.transforms.precision import Choice
from rebatch.tuning.request import Request
from rebatch.tuning.variants import PLAIN, VariantFiles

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
    """The search for the fastest variant on one provider. All providers get the same time.

    A step may add to `judges` and `notes`, and work `unhurried` if it limits its time by itself.
    """

    def __init__(self, request: Request, provider: str) -> None:
        self.progress, target = request.progress, request.settings.target
        self.batch, self.budget = target.batch, target.seconds / len(request.settings.alternatives)
        self.deadline = time.perf_counter() + self.budget * _SEARCH_PART
        self.variants = VariantFiles(request, provider)
        self.settings, self.folder = self.variants.settings, self.variants.folder
        self.judges: list[Judge] = []
        self.notes: list[str] = []
        self.timed: dict[VariantPlan, Variant] = {}
        self.layers: dict[Choice, list[LayerChoice]] = {}  # what each lowering gains and costs
        self._tried = {PLAIN}
        self._inadmissible: set[VariantPlan] = set()
        self._costs: dict[VariantPlan, float] = {}  # the seconds that loading and timing took
        pair = open_pair(request.source, self.variants.write(PLAIN), self.settings)
        self.is_random = bool(draws.random_outputs(pair.model, pinned=False))
        self.one_row_source = pair.original
        pair.original = self._runnable(pair.original, self.folder)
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

    def side(self, plan: VariantPlan) -> Side:
        """Load a variant as the runner does by default."""
        file = self.variants.path(plan)
        path = self._runnable(file, file.parent)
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
                if plan not in self._tried:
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
        left = max(self.deadline - time.perf_counter(), self.budget * _SEARCH_PART / 2)
        self.deadline = math.inf
        try:
            yield
        finally:
            self.deadline = time.perf_counter() + left

    def _attempt(self, plan: VariantPlan) -> None:
        self.progress(f"timing {plan}")
        self._tried.add(plan)
        try:
            path, leader = self.variants.write(plan), self.best
            self._time_first(plan)
            self._confirm_loss(leader, plan)
            if not all(judge(plan, path, self.timed[plan]) for judge in self.judges):
                self._inadmissible.add(plan)
        except (ModelError, LoopError):
            self._inadmissible.add(plan)
        # Every variant's file has a copy of the weights.
        for loser in self._tried.difference(self._finalists()):
            shutil.rmtree(self.variants.path(loser).parent, ignore_errors=True)

    def _confirm_loss(self, leader: VariantPlan, challenger: VariantPlan) -> None:
        """Time a beaten leader once more if that is cheap. One stall can spoil a short timing."""
        is_cheap = self._costs[leader] < self.budget * _CHEAP_PART
        if is_cheap and self.seconds(challenger) < self.seconds(leader):
            seconds = min(self.seconds(leader), self._time(leader))
            self.timed[leader].rows_per_s = self.batch / seconds

    def _finalists(self) -> list[VariantPlan]:
        reserves = self._fastest_of_each_arithmetic().values()
        return list(dict.fromkeys([*self.ranking()[:_FINALISTS], *reserves, PLAIN]))

    def _fastest_of_each_arithmetic(self) -> dict[Arithmetic, VariantPlan]:
        fastest: dict[Arithmetic, VariantPlan] = {}
        for plan in self.ranking():
            if self.variants.path(plan).exists():
                fastest.setdefault(plan.arithmetic, plan)
        return fastest

    def _winner(self) -> VariantPlan:
        """Time the close contenders again in turns, as far as the time budget allows.

        The machine's speed drifts, and two loads of one file can differ in speed.
        """
        limit = self.seconds(self.best) * _CLOSE
        close = [plan for plan in self._finalists() if self.seconds(plan) <= limit]
        cost = max(sum(self._costs[plan] for plan in close), 1e-9)
        rounds = min(_FINAL_ROUNDS, int(self.budget * _FINAL_PART / cost)) if close[1:] else 0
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

    def _time_first(self, plan: VariantPlan) -> None:
        started = time.perf_counter()
        self.timed[plan] = Variant(name=str(plan), rows_per_s=self.batch / self._time(plan))
        self._costs[plan] = time.perf_counter() - started

    def _time(self, plan: VariantPlan) -> float:
        """A variant's shortest call, since other load on the machine affects that least."""
        (call,) = self.side(plan).calls
        return best_times({plan: call}, 2, self.budget / 200)[plan]
