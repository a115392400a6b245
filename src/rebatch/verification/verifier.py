"""Verification from start to end. It holds one runtime session at a time."""

from __future__ import annotations

import dataclasses
import tempfile
import time
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np

from rebatch.errors import MismatchError, UsageError, quoted
from rebatch.files.load import load
from rebatch.results import Mismatch, OutputCheck, Verification
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import RunError, Session, seed_draws
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.sampler import Scenario
from rebatch.settings import VerifySettings
from rebatch.signature.interface import Interface, names_its_batch
from rebatch.verification import locate, probe, randomness, replay, rollout, trials
from rebatch.verification.compare import Tolerance, is_float, precisions
from rebatch.verification.explain import Explainer, Explanation
from rebatch.verification.sweep import RowMismatch, Sweep
from rebatch.verification.trials import Pair, Trial

_SIDE_SIZES = [2, 3, 7]  # for the scenarios after the first
_SIDE_ROWS = 32
_CASES_AT_ONCE = 64
_RANDOM_ROWS = 3


def run(
    original: Path,
    batched: Path,
    settings: VerifySettings,
    save_rows: Path | None = None,
    saved: replay.Saved | None = None,
    only_sizes: Sequence[int] = (),
) -> Verification:
    """With `saved` only those rows are run, and with `only_sizes` only batches of those sizes."""
    one_row = saved is not None and saved.one_row
    return _run(original, batched, settings, save_rows, saved, only_sizes, one_row)


def run_same(
    original: Path, changed: Path, settings: VerifySettings, save_rows: Path | None = None
) -> Verification:
    """Check that `changed`, which has the same inputs and outputs, computes what `original` does.

    Unless the original names a batch axis, each row is run through both files as it is.
    """
    one_row = not names_its_batch(Interface.of(load(original).model))
    return _run(original, changed, settings, save_rows, None, (), one_row)


def _run(
    original: Path,
    batched: Path,
    settings: VerifySettings,
    save_rows: Path | None,
    saved: replay.Saved | None,
    only_sizes: Sequence[int],
    one_row: bool,
) -> Verification:
    started = time.perf_counter()
    result = Verification(seed=settings.seed)
    seed_draws(settings.seed)
    try:
        pair = ModelPair.open(original, batched, settings, one_row)
    except MismatchError as error:
        result.mismatch = Mismatch(cause=f"{batched.name} does not fit the original: {error}")
        return result
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        suspect = _Verifier(pair, result, Path(folder), saved).find_fault(only_sizes)
    if suspect is not None and result.mismatch is not None and save_rows is not None:
        replay.save(pair, suspect, save_rows)
        result.mismatch.saved_rows = str(save_rows.absolute())
        result.mismatch.replay = replay.command(original, batched, save_rows)
    result.seconds = time.perf_counter() - started
    return result


class _Verifier:
    def __init__(
        self, pair: ModelPair, result: Verification, scratch: Path, saved: replay.Saved | None
    ) -> None:
        self._result, self._saved, self._label = result, saved, str(pair.original)

        def rewritten(change: Callable[[Path, Path], Path], stage: str) -> tuple[Path, Path]:
            return (
                change(pair.original, scratch / f"original-{stage}" / pair.original.name),
                change(pair.batched, scratch / f"batched-{stage}" / pair.batched.name),
            )

        if randomness.has_dropout(pair.model):
            files = rewritten(randomness.spell_out_dropout, "plain")
            pair = ModelPair.open(*files, pair.settings, pair.one_row)
        self._random = randomness.random_outputs(pair.model, pinned=False)
        self._free = self._pair = pair  # with its draws left free, and with them pinned
        if self._random:
            original, batched = rewritten(randomness.pin, "pinned")
            self._pair = dataclasses.replace(pair, original=original, batched=batched)

    def find_fault(self, only_sizes: Sequence[int]) -> RowMismatch | None:
        pair, result = self._pair, self._result
        planned = self._plan(only_sizes) if self._saved is None else self._replan(self._saved)
        expected = {
            id(r): r for trial in planned for step in trial.expected for r in step if r is not None
        }
        tolerance = Tolerance(precisions(pair.model.graph), pair.settings, expected.values())
        sweep = Sweep(pair, tolerance, randomness.random_outputs(pair.model, pinned=True))
        verdicts = (self._judge(lot, sweep, tolerance) for lot in sweep.rounds(planned) if lot)
        fault = next(filter(None, verdicts), None)
        if fault is None and self._random:
            rows = max(planned, key=lambda trial: trial.size).steps[0][:_RANDOM_ROWS]
            fault = randomness.check_draws(self._free, rows, self._random)
        result.axes = {} if pair.one_row else pair.axes | sweep.unbatcher.axes
        result.sizes = [sweep.sizes[size] for size in sorted(sweep.sizes)]
        result.outputs = [
            self._status(name, list(expected.values())) for name in pair.interface.outputs
        ]
        if sweep.too_large:
            sizes = ", ".join(map(str, sorted(sweep.too_large)))
            result.notes.append(f"Not checked, for lack of memory: batch {sizes}.")
        shared = [n for n, axis in pair.axes.items() if axis == "shared" and not pair.one_row]
        if unasked := [name for name in shared if name not in pair.settings.axes]:
            result.notes.append(
                f"The batched model has no batch axis on {quoted(unasked)}, so all rows share it."
            )
        if fault is not None:
            result.mismatch = _describe(fault, locate.first_divergent_node(pair, fault, tolerance))
        elif self._saved is None and all(output.status == "unchecked" for output in result.outputs):
            reasons = "; ".join(f"{output.name!r} {output.note}" for output in result.outputs)
            result.mismatch = Mismatch(
                cause=f"no output could be checked: {reasons}. Give realistic rows with `inputs` "
                "in the config"
            )
        return fault

    def _plan(self, only_sizes: Sequence[int]) -> list[Trial]:
        pair, result, sampler = self._pair, self._result, self._pair.sampler
        original = Session(pair.original, pair.settings, label=self._label)
        main, *others = sampler.scenarios(original)
        for size in () if pair.one_row else pair.settings.batch_sizes or ():
            main.check_batch(size)
        pool = sampler.valid_rows(original, main, trials.pool_size(pair, main))
        result.rows = len(pool)
        if only_sizes:
            return trials.batches(pool, only_sizes, sampler.rng)
        if pair.one_row:
            planned = trials.batches(pool, [1], sampler.rng)
        else:
            planned = trials.batches(pool, trials.sweep(pair, main, pool[0][1]), sampler.rng)
            planned += trials.independence(original, main, pool)
        planned += self._rollouts(original, main, pool)
        rolled = {main.outcomes}
        for scenario in others:
            side = sampler.valid_rows(
                original, scenario, min(_SIDE_ROWS, trials.pool_size(pair, scenario))
            )
            planned += trials.batches(side, [1] if pair.one_row else _SIDE_SIZES, sampler.rng)
            result.rows += len(side)
            if scenario.outcomes not in rolled:  # another branch has another recurrence
                rolled.add(scenario.outcomes)
                planned += self._rollouts(original, scenario, side)
        result.notes = list(dict.fromkeys(result.notes))
        return planned

    def _rollouts(self, original: Session, scenario: Scenario, pool: Sequence[Pair]) -> list[Trial]:
        pair, result = self._pair, self._result
        result.state = rollout.find_state(pair, pool[0])
        if not result.state:
            return []
        if randomness.random_outputs(pair.model, pinned=True) & set(result.state):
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
                f"No rollout was made: fed its own {quoted(result.state)}, the original fails."
            )
            return []
        if (steps := len(streams.steps)) < rollout.STEPS:
            result.notes.append(f"The original fails after {steps} steps of a rollout.")
        result.rollout_steps = max(result.rollout_steps, steps)
        return streams.row_by_row() if pair.one_row else [streams]

    def _replan(self, saved: replay.Saved) -> list[Trial]:
        pair = self._pair
        if list(saved.steps[0][0]) != list(pair.interface.inputs):
            raise UsageError(
                f"The saved rows have the inputs {quoted(saved.steps[0][0])}, and so belong to "
                "another model."
            )
        pair.sampler.annotate({name: array.shape for name, array in saved.steps[0][0].items()})
        original = Session(pair.original, pair.settings, label=self._label)
        trial = rollout.roll(pair, original, saved.steps, saved.state)
        trial.purpose, self._result.rows = saved.purpose, trial.size
        trial.expected = [
            [r if kept else None for r, kept in zip(step, saved.compared, strict=True)]
            for step in trial.expected
        ]
        return [trial]

    def _judge(
        self, suspects: Sequence[RowMismatch], sweep: Sweep, tolerance: Tolerance
    ) -> RowMismatch | None:
        """The first suspect that rounding does not explain."""
        result = self._result
        if broken := [suspect for suspect in suspects if suspect.got is None]:
            return broken[0]
        explained: dict[Hashable, Explanation | None] = {}
        judged: dict[tuple[int, int | None], int] = {}
        for position, suspect in enumerate(suspects):
            if judged.get(suspect.stream):  # after a flip, the two streams go their own ways
                continue
            if suspect.case not in explained:
                waiting = (s for s in suspects[position:] if not judged.get(s.stream))
                explained |= self._explain_some(waiting, explained, tolerance)
            found = explained[suspect.case]
            sweep.record(suspect.trial.size, found.gap if found else suspect.gap)
            if not found:
                return suspect
            result.boundary_flips += found.flips
            result.ill_conditioned_rows += not found.flips and suspect.stream not in judged
            judged[suspect.stream] = found.flips
        return None

    def _explain_some(
        self, suspects: Iterable[RowMismatch], done: Container[Hashable], tolerance: Tolerance
    ) -> dict[Hashable, Explanation | None]:
        """The next few new cases, up to the first without an explanation. In a quantised network
        most rows have a flip, and the values ahead of the steps would not fit for all of them."""
        pair = self._pair
        cases: dict[Hashable, RowMismatch] = {}
        for suspect in suspects:
            if len(cases) < _CASES_AT_ONCE and suspect.case not in done:
                cases[suspect.case] = cases.get(suspect.case, suspect)
        ahead = [step.ahead for step in probe.steps_of(pair.model)]
        names = ahead and [*ahead, *pair.interface.outputs]
        seen = locate.batched_values(pair, list(cases.values()), names)
        try:
            explainer = Explainer(pair, tolerance)
        except RunError:
            return dict.fromkeys(cases)
        found: dict[Hashable, Explanation | None] = {}
        for (case, suspect), values in zip(cases.items(), seen, strict=True):
            found[case] = explainer.explain(suspect, values)
            if found[case] is None:
                break
        return found

    def _status(self, name: str, results: Sequence[Row]) -> OutputCheck:
        arrays = [result[name] for result in results]
        if is_float(arrays[0].dtype) and all(
            a.size and np.isnan(a.astype(float)).all() for a in arrays
        ):
            return OutputCheck(name=name, status="unchecked", note="is all NaN")
        if name in self._random:
            pinned = (
                ""
                if name in randomness.random_outputs(self._pair.model, True)
                else "compared with the draws pinned, and "
            )
            note = (
                f"{pinned}tested for its distribution and for independent rows {randomness.PURPOSE}"
            )
            return OutputCheck(name=name, status="random", note=note)
        # Values are compared among results of one shape, since another size is not a variation.
        firsts = {a.shape: a for a in reversed(arrays)}
        if all(np.array_equal(a, firsts[a.shape], equal_nan=a.dtype.kind == "f") for a in arrays):
            return OutputCheck(name=name, status="unchecked", note="never varies")
        return OutputCheck(name=name, status="checked")


def _describe(fault: RowMismatch, first_node: str | None) -> Mismatch:
    gap, trial = fault.gap, fault.trial
    step = fault.step if trial.state else None
    place = f"at batch {trial.size}" + ("" if fault.row is None else f", row {fault.row}")
    place += ("" if step is None else f", step {step}") + (
        f", {trial.purpose}" if trial.purpose else ""
    )
    cause = (
        f"output {gap.output!r} {gap.what} {place}"
        if gap.output
        else f"it fails {place}: {gap.what}"
    )
    if fault.row is not None and np.isfinite(gap.error):
        cause += f": max abs diff {gap.error:.1e}"
        cause += f", {gap.used:.3g} times the tolerance" if np.isfinite(gap.used) else ""
    return Mismatch(
        cause=cause,
        output=gap.output or None,
        batch=trial.size,
        row=fault.row,
        step=step,
        error=None if fault.row is None else gap.error,
        first_node=first_node,
    )
