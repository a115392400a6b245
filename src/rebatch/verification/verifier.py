"""Run a verification from start to end: one loop over the table of checks."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from rebatch.discovery.single_rows import open_pair
from rebatch.errors import MismatchError
from rebatch.progress import Progress, silent
from rebatch.results import Mismatch, Verification
from rebatch.sampling.pair import ModelPair
from rebatch.settings import VerifySettings
from rebatch.verification import axes, outputs, replay
from rebatch.verification.case import Case, with_fixed_draws
from rebatch.verification.checks import CHECKS
from rebatch.verification.faults import Fault
from rebatch.verification.measures.tally import Tally
from rebatch.verification.probes import locate


def run(
    original: Path,
    batched: Path,
    settings: VerifySettings,
    save_rows: Path | None = None,
    saved: replay.Saved | None = None,
    only_sizes: Sequence[int] = (),
    progress: Progress = silent,
    one_row: bool = False,
) -> Verification:
    """Check that each row of `batched` equals the result of `original` for that row alone.

    The rows of a failure are written to `save_rows`. With `saved`, only the rows of an earlier
    failure are run. With `only_sizes`, only plain batches of those sizes are run. With `one_row`,
    both files take single rows.
    """
    started, result = time.perf_counter(), Verification(seed=settings.seed)
    try:
        pair = open_pair(original, batched, settings, saved.one_row if saved else one_row)
    except MismatchError as error:
        result.mismatch = Mismatch(cause=f"{batched.name} does not fit the original: {error}")
        return result
    pair = axes.check(pair, result)
    if result.mismatch is not None:
        return result
    with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
        pinned, unpinned = with_fixed_draws(pair, Path(folder))
        case = Case(pinned, result, unpinned, str(original), saved, only_sizes)
        fault = _first_fault(case, progress)
        _conclude(case, fault, progress)
    if result.mismatch and fault and fault.difference and save_rows is not None:
        replay.save(pair, fault.difference.to_replay(), save_rows, fault.leeway)
        result.mismatch.saved_rows = str(save_rows.absolute())
        result.mismatch.replay = replay.command(original, batched, save_rows)
    result.seconds = time.perf_counter() - started
    return result


def run_same(
    original: Path, changed: Path, settings: VerifySettings, save_rows: Path | None = None
) -> Verification:
    """Check that `changed`, which has the same inputs and outputs, computes what `original` does.

    Unless the original takes a batch, each row is run through both files as it is.
    """
    one_row = not axes.takes_batches(original, settings)
    return run(original, changed, settings, save_rows, one_row=one_row)


def _first_fault(case: Case, progress: Progress) -> Fault | None:
    """The checks go on if a file is over its budget, since no budget mends another fault."""
    over_budget = None
    for check in CHECKS:
        if check.always or not (case.saved or case.only_sizes):
            progress(check.doing)
            case.make_room()  # a session keeps the memory of its largest batch
            trials = check.trials(case)
            if (fault := check.measure(case, check, trials) if trials else None) is not None:
                if not fault.is_over_budget:
                    return fault
                case.budget.within_budget, over_budget = False, over_budget or fault
    return over_budget


def _conclude(case: Case, fault: Fault | None, progress: Progress) -> None:
    pair, result = case.pair, case.result
    tally = case.kept(Tally)
    tally.report(result)
    result.outputs = outputs.statuses(pair, case.variety, tally.unchecked)
    axes.report(pair, case.unbatcher, result)
    if fault is not None:
        result.mismatch = fault.mismatch()
        if fault.has_node and fault.difference:
            progress("looking for the first node that differs")
            case.close()
            node = locate.first_divergent_node(pair, fault.difference, case.tolerance)
            result.mismatch.first_node = node
    elif case.saved is None:
        question = pair.sampler.question(case.main.scenario)
        result.mismatch = outputs.nothing_checked(result.outputs, question)
    if pair.settings.has_budget:
        result.budget = case.budget
        case.budget.exact = case.is_exact and (fault is None or fault.is_over_budget)
        if not pair.one_row:
            case.budget.independent = not (fault and fault.difference and not fault.is_over_budget)
    _describe_run(pair, result)


def _describe_run(pair: ModelPair, result: Verification) -> None:
    """Record how the file ran and was judged, in the notes and in the cause of a mismatch too."""
    result.rtol, result.atol = pair.settings.rtol, pair.settings.atol
    execution = result.execution = pair.execution
    if not pair.provider.in_onnxruntime:
        title = pair.provider.title
        result.notes.append(f"The file ran on {title}, and the original on onnxruntime.")
        if result.mismatch is not None:
            result.mismatch.cause = f"on {title}, {result.mismatch.cause}"
    if len(pair.settings.alternatives) > 1:
        result.notes.append(f"Of the providers allowed, only '{execution.provider}' was checked.")
    if result.mismatch and execution.precision != "float32" and not pair.settings.has_budget:
        result.mismatch.cause += (
            f". The file's signature asks for {execution.precision} arithmetic, so give the "
            "`max_error` that it was tuned with"
        )
