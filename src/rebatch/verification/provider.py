"""What verification adds for a file that does not run in float32 on onnxruntime."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from rebatch.results import Verification
from rebatch.runtime.openvino.session import needs_64_bits
from rebatch.sampling.pair import ModelPair
from rebatch.verification.checker import RowChecker
from rebatch.verification.compare import Tolerance
from rebatch.verification.judge import Judge
from rebatch.verification.mismatch import RowMismatch
from rebatch.verification.trials import Trial


def fault_with_fixed_shapes(
    pair: ModelPair, tolerance: Tolerance, skipped: Collection[str], trials: Sequence[Trial]
) -> RowMismatch | None:
    """Run trials again as a runner with a `batch` does, for which OpenVINO picks other kernels."""
    pair = replace(pair, fixed_shapes=True)
    checker = RowChecker(pair, tolerance, skipped)
    judge = Judge(pair, tolerance, checker, Verification())  # the rows were counted the first time
    for of_one_size in to_repeat_with_fixed_shapes(pair, trials):
        groups = checker.mismatch_groups(of_one_size)
        if fault := next(filter(None, map(judge.first_fault, groups)), None):
            return fault
    return None


def to_repeat_with_fixed_shapes(pair: ModelPair, trials: Sequence[Trial]) -> list[list[Trial]]:
    """Each size has to be compiled, so only the smallest, the largest and the user's are run."""
    if pair.execution.provider != "openvino" or not trials:
        return []
    planned = {trial.size for trial in trials}
    sizes = sorted({min(planned), max(planned), *(pair.settings.batch_sizes or ())})
    return [[trial for trial in trials if trial.size == size] for size in sizes]


def runnable(pair: ModelPair, extreme: Sequence[Trial], result: Verification) -> list[Trial]:
    """Leave out the trials with integers that the runner refuses, and so cannot get wrong."""
    if pair.execution.provider != "openvino":
        return list(extreme)
    kept = [
        trial
        for trial in extreme
        if not any(needs_64_bits(array) for row in trial.steps[0] for array in row.values())
    ]
    if len(kept) < len(extreme):
        result.notes.append(
            "Integers beyond 32 bits were not tried. OpenVINO's runner refuses them."
        )
    return kept


def describe(pair: ModelPair, result: Verification) -> None:
    """Record how the file ran and was judged, in the notes and in the cause of a mismatch too."""
    result.rtol, result.atol = pair.settings.rtol, pair.settings.atol
    execution = result.execution = pair.execution
    if execution.provider == "openvino":
        result.notes.append("The file ran on OpenVINO, and the original on onnxruntime.")
        if result.mismatch is not None and "OpenVINO" not in result.mismatch.cause:
            result.mismatch.cause += ", on OpenVINO"
    if len(pair.settings.alternatives) > 1:
        result.notes.append(f"Of the providers allowed, only '{execution.provider}' was checked.")
    if result.mismatch and execution.precision != "float32" and not pair.settings.has_budget:
        result.mismatch.cause += (
            f". The file's signature asks for {execution.precision} arithmetic, so give the "
            "`max_error` that it was tuned with"
        )
