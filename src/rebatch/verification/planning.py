"""Draw rows, run the original on them, and arrange them into the trials of a verification."""

from __future__ import annotations

from collections.abc import Sequence

from rebatch.errors import UsageError, quoted
from rebatch.graph import draws
from rebatch.results import Verification
from rebatch.runtime.session import RunError, Session
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.verification import independence, replay, rollout, sweep, trials
from rebatch.verification.stress_trials import StressPlanner
from rebatch.verification.trials import Sample, Trial

# Only the main scenario gets the whole sweep. The others get these batch sizes and this many rows.
_EXTRA_SIZES = [2, 3, 7]
_EXTRA_ROWS = 32
_FEWEST_MAIN_ROWS = 12


class Planner:
    """Does all the runs of the original, so that its session can close before the comparison."""

    def __init__(self, pair: ModelPair, result: Verification, label: str) -> None:
        """`result` receives the counts and notes, and `label` names the original in errors."""
        self._pair, self._result, self._label = pair, result, label
        self.scenarios: list[Scenario] = []  # those that `plan` drew from, the main one first
        self.stress_trials: list[Trial] = []  # filled by `plan`, and compared apart from the rest

    def plan(self, only_sizes: Sequence[int]) -> list[Trial]:
        """Plan every trial or, with `only_sizes`, just plain batches of those sizes."""
        pair, result, sampler = self._pair, self._result, self._pair.sampler
        original = Session(pair.original, pair.settings, label=self._label)
        main, *others = self.scenarios = sampler.scenarios(original)
        for size in () if pair.one_row else pair.settings.batch_sizes or ():
            main.check_batch(size)
        pool = sampler.valid_rows(original, main, trials.pool_size(pair, main))
        result.rows = len(pool)
        if len(pool) < sampler.recorded_rows:
            result.notes += filter(None, [sampler.describe_rejected(original, main, pool[0][0])])
        pool += sampler.stand_ins(original, main, _FEWEST_MAIN_ROWS - len(pool))
        if only_sizes:
            return trials.batches(pool, only_sizes, sampler.rng)
        if pair.one_row:
            planned = trials.batches(pool, [1], sampler.rng)
        else:
            planned = trials.batches(pool, sweep.batch_sizes(pair, main, pool[0][1]), sampler.rng)
            if (large := sweep.large_batch(pair, main)) < trials.LARGE_BATCH:
                result.notes.append(
                    f"The model is slow, so batch {large} was checked in place of "
                    f"{trials.LARGE_BATCH}. `--batch-sizes` adds more."
                )
            planned += independence.plan(original, main, pool)
        planned += self._rollouts(original, main, pool)
        branches = {main.outcomes: (main, pool)}
        for scenario in others:
            count = trials.pool_size(pair, scenario)
            if sampler.recorded_in(scenario) == sampler.recorded_rows:  # no rows of its own
                count = min(_EXTRA_ROWS, count)
            extra_pool = sampler.valid_rows(original, scenario, count)
            result.rows += len(extra_pool)
            extra_pool += sampler.stand_ins(original, scenario, 2 - len(extra_pool))
            planned += trials.batches(
                extra_pool, [1] if pair.one_row else _EXTRA_SIZES, sampler.rng
            )
            # Shared values that select another branch may update the state differently.
            if scenario.outcomes not in branches:
                branches[scenario.outcomes] = scenario, extra_pool
                planned += self._rollouts(original, scenario, extra_pool)
        stress = StressPlanner(pair, original)
        self.stress_trials = [t for branch in branches.values() for t in stress.plan(*branch)]
        result.extreme_rows = stress.rows
        result.notes = list(dict.fromkeys(result.notes))
        return planned

    def _rollouts(
        self, original: Session, scenario: Scenario, pool: Sequence[Sample]
    ) -> list[Trial]:
        pair, result = self._pair, self._result
        found = rollout.find_state(pair, original, pool)
        result.state, result.notes = found.pairs, [*result.notes, *found.notes]
        if not result.state:
            return []
        if draws.random_outputs(pair.model, pinned=True) & set(result.state):
            result.notes.append("No rollout was made, because a state depends on random draws.")
            return []
        try:
            streams = rollout.plan(pair, original, scenario, pool, result.state)
        except RunError as error:
            if pair.settings.state:
                raise UsageError(
                    f"state: the original cannot be fed its own states. {error}"
                ) from error
            result.notes.append(
                "No rollout was made, because the original fails when it is fed its own "
                f"{quoted(result.state)}."
            )
            return []
        if (steps := len(streams.steps)) < rollout.STEPS:
            result.notes.append(f"The original fails after {steps} steps of a rollout.")
        result.rollout_steps = max(result.rollout_steps, steps)
        return streams.row_by_row() if pair.one_row else [streams]

    def plan_replay(self, saved: replay.Saved) -> list[Trial]:
        """Rebuild the trial of a saved failure, with fresh results from the original."""
        pair = self._pair
        if list(saved.steps[0][0]) != list(pair.interface.inputs):
            raise UsageError(
                f"The saved rows have the inputs {quoted(saved.steps[0][0])}, and so belong to "
                "another model."
            )
        pair.sampler.annotate({name: array.shape for name, array in saved.steps[0][0].items()})
        original = Session(pair.original, pair.settings, label=self._label)
        trial = rollout.run_original(pair, original, saved.steps, saved.state)
        trial.purpose, self._result.rows = saved.purpose, trial.size
        trial.expected = [
            [
                r if is_compared else None
                for r, is_compared in zip(step, saved.compared, strict=True)
            ]
            for step in trial.expected
        ]
        return [trial]
