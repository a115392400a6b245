"""What each stage does for one model. A stage adds its part to the model's record."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path

from rebatch.api.bench import time_eager, time_models
from rebatch.api.convert import UNSPENT_BUDGET
from rebatch.api.converter import Converter
from rebatch.api.finish import Draft, Rewritten, finish
from rebatch.api.tune import tune_file
from rebatch.api.verify import verify_file, verify_points
from rebatch.errors import MismatchError
from rebatch.files import install, layout, stamps
from rebatch.pipeline import blame, publishing, tasks
from rebatch.pipeline.sourcing import fetch, load_and_stamp, source
from rebatch.pipeline.tasks import InTurnTask, ModelTask
from rebatch.results import ChainResult, ModelResult, Recommendation, Verification

_log = logging.getLogger("rebatch")
_FAILING_ROWS = "failing_rows.npz"


def convert(task: ModelTask, result: ModelResult) -> None:
    origin = result.source
    loaded = load_and_stamp(Path(origin.path), origin)
    origin.sha256, origin.bytes = loaded.sha256, sum(file.stat().st_size for file in loaded.files)
    settings, destination = task.settings, task.model_written_by("convert")
    result.conversion = Converter(loaded, settings, settings.external_data).write(destination)


def tune(task: ModelTask, result: ModelResult) -> None:
    """If the fastest variant fails its check, the plain conversion goes on to `verify` instead."""
    path, rows = task.model_written_by("tune"), task.folder("tune") / "tuning_rows.npz"
    tuned = tune_file(Path(result.source.path), path, task.settings, rows, _log.info)
    rows.unlink(missing_ok=True)  # `verify` saves the evidence of a model that still fails
    result.conversion, result.tuning = tuned.conversion, tuned.tuning


def optimize(task: ModelTask, result: ModelResult) -> None:
    from rebatch.api.optimize import optimize_file  # onnxscript is slow to import

    settings, path = task.settings, task.model_written_by("optimize")
    given = task.model_written_by(task.stage_before("optimize"))
    plain = path.parent / "plain" / path.name
    if task.stage_before("optimize") == "convert":  # later, a fault could be the optimizer's
        _verify_copy("optimize", plain, task, result)
        given = plain
        result.verification = result.batched_sha256 = None
    tied = layout.tied_path(path, settings.on_onnxruntime().providers[0])
    result.optimization = made = optimize_file(given, path, settings)
    layout.remove_model(plain)
    if made.tied_to:  # checked here, since the next job may run on another kind of CPU
        made.tied_file, made.tied_sha256 = tied.name, stamps.sha256(layout.written_files(tied))
        check = verify_file(
            Path(result.source.path),
            tied,
            settings.on_onnxruntime(),
            task.folder("optimize") / _FAILING_ROWS,
        )
        result.verification = None if check.passed else check
        _require_pass(check)


def verify(task: ModelTask, result: ModelResult) -> None:
    if task.settings.has_budget and "tune" not in task.stages:
        result.notes.append(UNSPENT_BUDGET)
    _verify_copy("verify", task.candidate, task, result)


def benchmark(task: ModelTask, result: ModelResult) -> None:
    measured = time_models(
        [(Path(result.source.path), task.candidate, task.settings)], task.settings, _log.info
    )
    _verify_recommended(task, result, measured.recommendation)
    if task.found.kind == "pytorch":
        found, original = task.found, Path(result.source.path)
        time_eager(found.location, found.factory, original, task.candidate, task.settings, measured)
    result.benchmark, result.search, result.loop = measured.points, measured.search, measured.loop
    result.thread_sweep, result.recommendation = measured.thread_sweep, measured.recommendation
    result.gpu, result.timed_shapes = measured.gpu, measured.timed_shapes


def time_in_turn(task: InTurnTask, result: ChainResult) -> None:
    members = [(member, member.latest()[0]) for member in task.members]
    if failed := [record.name for _, record in members if record.status != "pass"]:
        result.cause = f"Not timed in turn, because {', '.join(failed)} did not pass."
        return
    pairs = [
        (Path(record.source.path), member.candidate, member.settings) for member, record in members
    ]
    files = {p: s for member in task.members for p, s in member.bases["benchmark"].files.items()}
    sources = [record.source for _, record in members]
    with blame.on_replaced_files(files, *sources):
        alone = {record.name: [*record.benchmark, *record.search] for _, record in members}
        measured = time_models(pairs, task.settings, _log.info, alone)
    for member, record in members:
        try:
            with blame.on_the_machine(), blame.on_replaced_files(files, record.source):
                _verify_recommended(member, record, measured.recommendation)
        except MismatchError as error:
            record.status, record.cause, record.published = "fail", str(error), None
            publishing.withdraw(member)
            tasks.write(record, member.record("benchmark"))
            raise MismatchError(f"{record.name}: {error}") from error
    result.points = sorted([*measured.points, *measured.search], key=lambda point: point.batch)
    result.recommendation = measured.recommendation


def _verify_copy(stage: str, path: Path, task: ModelTask, result: ModelResult) -> None:
    """Copy the model of the stage before this one to `path`, and finish it there.

    A plain conversion that fails is tried again with loops, and a model that passes may gain
    metadata. Neither must touch the earlier stage's file, which outlives this stage's settings.
    """
    original, before, settings = Path(result.source.path), task.stage_before(stage), task.settings
    install.copy(task.model_written_by(before), path)
    digest = stamps.sha256(layout.written_files(path))
    assert result.conversion is not None
    converter = Converter(original, settings, settings.external_data)
    kind, rows = Draft if before == "convert" else Rewritten, task.folder(stage) / _FAILING_ROWS
    done = finish(kind(converter, path, result.conversion, settings, rows, _log.info))
    result.conversion, result.verification = done.conversion, done.verification
    result.batched_sha256 = stamps.sha256(layout.written_files(path)) if done.is_changed else digest
    _require_pass(done.verification)


def _verify_recommended(
    task: ModelTask, result: ModelResult, recommendation: Recommendation
) -> None:
    original, rows = Path(result.source.path), task.folder("benchmark") / _FAILING_ROWS
    check = verify_points(recommendation.points, original, task.candidate, task.settings, rows)
    if (earlier := result.verification) is not None:
        sizes = {size.batch: size for size in (*check.sizes, *earlier.sizes)}
        earlier.sizes, earlier.mismatch = [sizes[batch] for batch in sorted(sizes)], check.mismatch
        if earlier.budget and check.budget and not check.passed:
            earlier.budget.independent = earlier.budget.exact = False
    _require_pass(check)


def _require_pass(verification: Verification) -> None:
    if verification.mismatch is not None:
        raise MismatchError(verification.mismatch.cause)


STAGES: dict[str, Callable[[ModelTask, ModelResult], None]] = {
    stage.__name__: stage for stage in (fetch, source, convert, tune, optimize, verify, benchmark)
}
