"""One verification: the two models, the ordinary rows, and what its checks have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from rebatch.files.tensors import stored_bytes
from rebatch.graph import draws
from rebatch.graph.tolerances import default_rtols
from rebatch.results import BudgetCheck, Verification
from rebatch.runner.fixed import FixedBatches
from rebatch.runner.model import BatchedModel
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.signature.rows import join
from rebatch.verification.compare import Tolerance
from rebatch.verification.distance import Distances
from rebatch.verification.effort import Effort, rows_to_keep
from rebatch.verification.outputs import Variety
from rebatch.verification.replay import Saved
from rebatch.verification.trials import Outcome, Results, Sample, Trial

T = TypeVar("T")
_OPEN_BYTES = 256 << 20  # for the weights of all the models that are open at one time
_FEWEST_MAIN_ROWS, _OTHER_ROWS = 12, 32
_SLOW_ROWS = 5  # of another size, where they take the same branches as the main ones


@dataclass(frozen=True)
class Pool:
    """The ordinary rows of one scenario, on which the original has been run once."""

    scenario: Scenario
    samples: list[Sample]


class Case:
    """Opens both models as they are needed, and runs trials on them."""

    def __init__(
        self,
        pair: ModelPair,
        result: Verification,
        unpinned: ModelPair | None = None,
        label: str | None = None,
        saved: Saved | None = None,
        only_sizes: Sequence[int] = (),
    ) -> None:
        """`pair` has its random draws pinned. `label` names the original in errors.

        With `saved`, only the rows of an earlier failure are run. With `only_sizes`, only plain
        batches of those sizes are.
        """
        self.pair, self.unpinned, self.result = pair, unpinned or pair, result
        self.saved, self.only_sizes, self._label = saved, only_sizes, label
        settings = pair.settings
        self.effort, self.unbatcher = Effort.of(settings), pair.unbatcher()
        self.random = draws.random_outputs(pair.model, pinned=True)  # only their shapes count
        self.shared = [name for name, axis in pair.axes.items() if axis == "shared"]
        self.variety = Variety()
        # The inputs of the extreme rows and of some steps of rollouts, for what they reach.
        self.other_rows: list[Row] = []
        self.budget = BudgetCheck(max_error=settings.max_error, max_flips=settings.max_flips)
        # Under a budget, whether all rows so far would pass without it.
        self.is_exact = saved is None or saved.leeway is None
        self._open: dict[Hashable, Any] = {}
        self._kept: dict[Hashable, Any] = {}
        self._most_open = max(1, _OPEN_BYTES // max(stored_bytes(pair.model), 1))

    def note(self, text: str) -> None:
        if text and text not in self.result.notes:
            self.result.notes.append(text)

    def kept(self, make: Callable[[Case], T]) -> T:
        """What `make` gives for this verification. It is made only once."""
        if make not in self._kept:
            self._kept[make] = make(self)
        return self._kept[make]

    def opened(self, key: Hashable, start: Callable[[], T], beside: int = 0) -> T:
        """A session or a probe. Those that were used longest ago close first, if memory is short.

        At least the latest `beside` others stay open. Do not hold on to the result.
        """
        if key not in self._open:
            self.make_room(beside)
        self._open[key] = self._open.pop(key) if key in self._open else start()
        return self._open[key]

    def make_room(self, beside: int = 0) -> None:
        """Close sessions until there is room for another."""
        while len(self._open) >= max(self._most_open, beside + 1):
            del self._open[next(iter(self._open))]

    def close(self) -> None:
        """Close all sessions, ahead of work that opens its own."""
        self._open.clear()

    def original(self, beside: int = 0) -> Session:
        path, settings = self.pair.original, self.pair.settings
        return self.opened("original", lambda: Session(path, settings, label=self._label), beside)

    def batched(self, whole: bool = True, fixed_shapes: bool = False) -> AnySession:
        """The file as a runner would run it. If `whole`, it is not run in shares."""
        whole = whole or not self.pair.share_axes
        start = self._with_fixed_shapes if fixed_shapes else self.pair.open_batched
        return self.opened(("batched", whole, fixed_shapes), lambda: start(whole))

    def _with_fixed_shapes(self, whole: bool) -> AnySession:
        pair = self.pair
        model = BatchedModel.read(pair.batched, pair.axes, state={})
        execution = pair.execution.model_copy(update={"shares": not whole})
        return FixedBatches(replace(model, execution=execution), pair.settings)

    def run_rows(self, session: AnySession, rows: Sequence[Row], wanted: Results) -> list[Row]:
        """Each row's part of the batch's results, whose shapes are checked against `wanted`."""
        return self.unbatcher.rows(session.run(join(rows, self.pair.axes)), wanted)

    def original_steps(self, trial: Trial, beside: int = 0) -> Iterator[tuple[list[Row], Results]]:
        """Yield each step's rows with the original's own states, and its results for them."""
        fed: list[Row] = []
        results: Results = []
        for step, rows in enumerate(trial.steps):
            fed = trial.following(self.pair.interface, rows, fed, results)
            is_kept = step < len(trial.results)
            results = trial.results[step] if is_kept else [*map(self.original(beside).run, fed)]
            yield fed, results

    def play(self, trial: Trial, run: Callable[[list[Row], Results], Results]) -> Iterator[Outcome]:
        """Take the original and `run`, which stands for the batched model, through a trial.

        Each is fed its own states, so that errors add up as in use. Only one step is in memory.
        """
        batch: list[Row] = []
        latest: Results = []
        for step, (fed, results) in enumerate(self.original_steps(trial, beside=1)):
            batch = trial.following(self.pair.interface, trial.steps[step], batch, latest)
            wanted = [None if k in trial.neighbours else want for k, want in enumerate(results)]
            got = run(batch, wanted)
            for k, want in enumerate(wanted):
                if want is not None:
                    yield Outcome(step, k, fed[k], want, got[k], batch)
            latest = [own or want for own, want in zip(got, results, strict=True)]

    def as_run(self, trial: Trial) -> list[Trial]:
        """The trial, or one for each of its rows if the file takes single rows."""
        if not self.pair.one_row:
            return [trial]
        return [trial.keeping([k]) for k in range(trial.size) if k not in trial.neighbours]

    def observe(self, results: Sequence[Row]) -> None:
        """Learn from further results of the original how its outputs vary."""
        for result in results:
            self.variety.see(result)
        self.tolerance.observe(results)

    @functools.cached_property
    def tolerance(self) -> Tolerance:
        """For ordinary rows. It knows the usual sizes of the outputs from the pools."""
        results = [result for pool in self.pools for _, result in pool.samples]
        return Tolerance(default_rtols(self.pair.model.graph), self.pair.settings, results)

    @functools.cached_property
    def distances(self) -> Distances:
        return Distances(self.pair, self.random)

    @functools.cached_property
    def pools(self) -> list[Pool]:
        """A pool for each scenario, starting with the main one."""
        pools = [self._saved_pool(self.saved)] if self.saved else self._drawn_pools()
        for pool in pools:
            for _, result in pool.samples:
                self.variety.see(result)
        return pools

    @property
    def main(self) -> Pool:
        return self.pools[0]

    @property
    def branches(self) -> list[Pool]:
        """The first pool for each branch that the shared inputs select."""
        return list({pool.scenario.outcomes: pool for pool in self.pools[::-1]}.values())[::-1]

    def _drawn_pools(self) -> list[Pool]:
        pair, sampler, original = self.pair, self.pair.sampler, self.original()
        main, *others = sampler.scenarios(original)
        for size in () if pair.one_row else pair.settings.batch_sizes or ():
            main.check_batch(size)
        pools = []
        for scenario in [main] if self.only_sizes else [main, *others]:
            recorded = sampler.recorded_in(scenario)
            count = recorded or self.effort.pool_size(scenario.cost)
            if scenario is not main and recorded == sampler.recorded_rows:  # no rows of its own
                fitting = rows_to_keep(scenario.cost, 1 / 2 / len(others))
                count = min(count, _OTHER_ROWS, max(fitting, 2))
                if self.effort.is_slow(scenario.cost) and scenario.outcomes == main.outcomes:
                    count = min(count, _SLOW_ROWS)
            samples = sampler.valid_rows(original, scenario, count)
            self.result.rows += len(samples)
            if scenario is main and len(samples) < sampler.recorded_rows:
                self.note(sampler.describe_rejected(original, main, samples[0][0]))
            fewest = _FEWEST_MAIN_ROWS if scenario is main else 2
            samples += sampler.stand_ins(original, scenario, fewest - len(samples))
            pools.append(Pool(scenario, samples))
        sampler.annotate(main.shapes)
        return pools

    def _saved_pool(self, saved: Saved) -> Pool:
        rows = saved.first_rows(self.pair.interface)
        scenario = self.pair.sampler.scenario_of(rows[0])
        self.result.rows = len(rows)
        return Pool(scenario, [(row, self.original().run(row)) for row in rows])


def with_fixed_draws(pair: ModelPair, scratch: Path) -> tuple[ModelPair, ModelPair]:
    """Rows are compared with the random draws pinned, and distributions with them only seeded."""

    def rewritten(pair: ModelPair, change: Callable[[Path, Path], Path], name: str) -> ModelPair:
        return replace(
            pair,
            original=change(pair.original, scratch / f"original-{name}" / pair.original.name),
            batched=change(pair.batched, scratch / f"batched-{name}" / pair.batched.name),
        )

    if draws.has_dropout(pair.model):
        files = rewritten(pair, draws.expand_dropout, "plain")
        plain = ModelPair.open(files.original, files.batched, pair.settings, pair.one_row)
        pair = replace(plain, grouped=pair.grouped)
    if not draws.random_outputs(pair.model, pinned=False):
        return pair, pair
    seeded = rewritten(pair, functools.partial(draws.seed_draws, seed=pair.settings.seed), "seeded")
    return rewritten(seeded, draws.pin, "pinned"), seeded
