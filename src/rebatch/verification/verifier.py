"""Run a verification from start to end. Only one model is loaded in the runtime at a time."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rebatch.discovery.single_rows import open_pair
from rebatch.errors import MismatchError
from rebatch.graph import draws
from rebatch.graph.tolerances import default_rtols
from rebatch.progress import Progress, silent
from rebatch.results import Mismatch, Verification
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification import axes, locate, outputs, provider, randomness, reach, replay, rollout
from rebatch.verification.checker import RowChecker
from rebatch.verification.checks.padding import check as padding_check
from rebatch.verification.compare import Tolerance
from rebatch.verification.judge import Judge
from rebatch.verification.mismatch import RowMismatch, describe
from rebatch.verification.planning import Planner
from rebatch.verification.stress import StressCheck
from rebatch.verification.verdicts import Verdicts


def run(
    original: Path,
    batched: Path,
    settings: VerifySettings,
    save_rows: Path | None = None,
    saved: replay.Saved | None = None,
    only_sizes: Sequence[int] = (),
    progress: Progress = silent,
) -> Verification:
    """Check that each row of `batched` equals the result of `original` for that row alone.

    The rows of a failure are written to `save_rows`. With `saved`, only the rows of an earlier
    failure are run. With `only_sizes`, only plain batches of those sizes are run. Under an error
    budget, `verdicts.py` says what is checked instead.
    """
    one_row = saved is not None and saved.one_row
    return _run(original, batched, settings, save_rows, saved, only_sizes, one_row, progress)


def run_same(
    original: Path, changed: Path, settings: VerifySettings, save_rows: Path | None = None
) -> Verification:
    """Check that `changed`, which has the same inputs and outputs, computes what `original` does.

    Unless the original takes a batch, each row is run through both files as it is.
    """
    one_row = not axes.takes_batches(original, settings)
    return _run(original, changed, settings, save_rows, None, (), one_row)


def _run(
    original: Path,
    batched: Path,
    settings: VerifySettings,
    save_rows: Path | None,
    saved: replay.Saved | None,
    only_sizes: Sequence[int],
    one_row: bool,
    progress: Progress = silent,
) -> Verification:
    started = time.perf_counter()
    result = Verification(seed=settings.seed)
    try:
        pair = open_pair(original, batched, settings, one_row)
    except MismatchError as error:
        result.mismatch = Mismatch(cause=f"{batched.name} does not fit the original: {error}")
        return result
    pair = axes.check(pair, result)
    if result.mismatch is not None:
        return result
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        verifier, leeway = _Verifier(pair, result, Path(folder), saved), None
        if settings.has_budget:
            plain = original, batched, settings.without_budget(), None, saved, only_sizes, one_row
            verdicts = verifier.verdicts()
            result = verdicts.give(lambda: _run(*plain, progress), saved, only_sizes)
            fault, leeway = verdicts.fault, verdicts.leeway
        else:
            fault = verifier.find_fault(only_sizes, progress)
        is_whole = saved is None and not only_sizes and not one_row
        if result.passed and is_whole and not (result.budget and result.budget.exact):
            result.mismatch = rollout.check_signature(pair, result)
        if result.passed and is_whole and not (result.budget and result.budget.exact):
            progress("checking whether rows can be padded")
            verifier.check_padding()
    if not (result.budget and result.budget.exact):  # that result has been through here already
        provider.describe(pair, result)
    if fault is not None and result.mismatch is not None and save_rows is not None:
        replay.save(pair, fault, save_rows, leeway)
        result.mismatch.saved_rows = str(save_rows.absolute())
        result.mismatch.replay = replay.command(original, batched, save_rows)
    result.seconds = time.perf_counter() - started
    return result


class _Verifier:
    """One verification. Copies of random models are written to the folder `scratch`."""

    def __init__(
        self, pair: ModelPair, result: Verification, scratch: Path, saved: replay.Saved | None
    ) -> None:
        self._result, self._saved = result, saved
        self._label = str((pair.grouped or pair).original)

        def rewritten(change: Callable[[Path, Path], Path], suffix: str) -> tuple[Path, Path]:
            return (
                change(pair.original, scratch / f"original-{suffix}" / pair.original.name),
                change(pair.batched, scratch / f"batched-{suffix}" / pair.batched.name),
            )

        if draws.has_dropout(pair.model):
            files = rewritten(draws.expand_dropout, "plain")
            plain = ModelPair.open(*files, pair.settings, pair.one_row)
            pair = dataclasses.replace(plain, grouped=pair.grouped)
        self._random_outputs = draws.random_outputs(pair.model, pinned=False)
        if self._random_outputs:
            seeded = functools.partial(draws.seed_draws, seed=pair.settings.seed)
            original, batched = rewritten(seeded, "seeded")
            pair = dataclasses.replace(pair, original=original, batched=batched)
        # Rows are compared with the random draws pinned, and distributions without.
        self._unpinned = self._pair = pair
        if self._random_outputs:
            original, batched = rewritten(draws.pin, "pinned")
            self._pair = dataclasses.replace(pair, original=original, batched=batched)

    def verdicts(self) -> Verdicts:
        return Verdicts(self._pair, self._unpinned, self._result, self._label)

    def check_padding(self) -> None:
        padding_check.check(self._pair, self._result)

    def find_fault(self, only_sizes: Sequence[int], progress: Progress) -> RowMismatch | None:
        """Run all checks, fill in the result, and return the mismatch that failed it, if any."""
        pair, result = self._pair, self._result
        progress("running the original on single rows")
        planner = Planner(pair, result, self._label)
        planned = (
            planner.plan(only_sizes) if self._saved is None else planner.plan_replay(self._saved)
        )
        expected = {
            id(r): r for trial in planned for step in trial.expected for r in step if r is not None
        }
        tolerance = Tolerance(default_rtols(pair.model.graph), pair.settings, expected.values())
        skipped = draws.random_outputs(pair.model, pinned=True)
        checker = RowChecker(pair, tolerance, skipped)
        judge = Judge(pair, tolerance, checker, result)
        progress("comparing batches with those rows")
        fault = next(filter(None, map(judge.first_fault, checker.mismatch_groups(planned))), None)
        fault = fault or provider.fault_with_fixed_shapes(pair, tolerance, skipped, planned)
        extreme = planner.stress_trials
        if fault is None:
            progress("trying extreme values and rare branches")
        if fault is None and self._saved is None and not only_sizes:
            extreme = [*extreme, *reach.plan(pair, planner.scenarios, planned, extreme, result)]
        if fault is None and extreme:
            fault = StressCheck(pair, checker.unbatcher).find_fault(
                provider.runnable(pair, extreme, result), result
            )
        if fault is None:
            fault = randomness.check_draws(self._unpinned, planned, result.notes)
        result.sizes = [checker.sizes[size] for size in sorted(checker.sizes)]
        result.outputs = outputs.statuses(pair, list(expected.values()))
        result.notes += checker.notes
        axes.report(pair, checker.unbatcher, result)
        if fault is not None:
            progress("looking for the first node that differs")
            result.mismatch = describe(fault, locate.first_divergent_node(pair, fault, tolerance))
        elif self._saved is None:
            result.mismatch = outputs.nothing_checked(result.outputs)
        return fault
