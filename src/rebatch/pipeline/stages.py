"""What each stage does for one model. A stage adds its part to the model's record."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from rebatch.api.bench import time_eager, time_models
from rebatch.api.convert import UNSPENT_BUDGET
from rebatch.api.converter import Converter
from rebatch.api.finish import Draft, Rewritten, finish
from rebatch.api.outpaced import mark_outpaced
from rebatch.api.screening import measure_drift, require_healthy
from rebatch.api.tune import retune_file, tune_file
from rebatch.api.verify import verify_file, verify_points
from rebatch.errors import MismatchError, SurroundingsError
from rebatch.files import install, layout, stamps
from rebatch.pipeline import blame, publishing, series, tasks, timings
from rebatch.pipeline.series import Roster
from rebatch.pipeline.sourcing import fetch, load_and_stamp, source
from rebatch.pipeline.tasks import IN_TURN, InTurnTask, ModelTask
from rebatch.results import ChainResult, ModelResult, Recommendation, Verification

_log = logging.getLogger("rebatch")
_FAILING_ROWS = "failing_rows.npz"
_TIMINGS = (
    *("benchmark", "search", "thread_sweep", "loop", "recommendation"),
    *("gpu", "timed_shapes", "threads"),
)


def convert(task: ModelTask, result: ModelResult) -> None:
    origin = result.source
    loaded = load_and_stamp(Path(origin.path), origin)
    origin.sha256, origin.bytes = loaded.sha256, sum(file.stat().st_size for file in loaded.files)
    settings, destination = task.settings, task.model_written_by("convert")
    result.conversion = Converter(loaded, settings, settings.external_data).write(destination)
    if not settings.allow_nan:
        require_healthy(loaded.path, settings)


def tune(task: ModelTask, result: ModelResult) -> None:
    """If the fastest variant fails its check, the plain conversion goes on to `verify` instead."""
    path, rows = task.model_written_by("tune"), task.folder("tune") / "tuning_rows.npz"
    tuned = tune_file(Path(result.source.path), path, task.settings, rows, _log.info)
    rows.unlink(missing_ok=True)  # `verify` saves the evidence of a model that still fails
    result.conversion, result.tuning = tuned.conversion, tuned.tuning


def reuse_plan(task: ModelTask, result: ModelResult) -> None:
    """Build the variant that tuning kept for the model's series."""
    timed = timings.load(task, "tune").model
    assert timed is not None and timed.tuning is not None
    source, path = Path(result.source.path), task.model_written_by("tune")
    tuned = retune_file(source, path, task.settings, timed.tuning, None, _log.info)
    result.conversion, result.tuning = tuned.conversion, tuned.tuning
    result.tuning.unreliable = timed.tuning.unreliable
    _credit(task, result, timed)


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


def drift(task: ModelTask, result: ModelResult) -> None:
    if (roster := Roster.of(task)) is None:
        raise SurroundingsError("The series of its checkpoint are not known yet.")
    locations = {}

    def earlier() -> Iterator[tuple[str, Path]]:
        for key in roster.before(task.key):
            found, file = task.model(key).found, roster.root[key]
            if stamps.stamp(Path(file.path)) == file.stamp:
                name = series.name_for(task, found.checkpoint, found.name)
                locations[name] = found.location
                yield name, Path(file.path)

    result.drift = moved = measure_drift(Path(result.source.path), earlier(), task.settings)
    if moved is None:
        return
    moved.location = locations[moved.predecessor]
    if (most := task.settings.max_drift) is not None and not moved.error <= most:
        raise MismatchError(
            f"Output {moved.output!r} has drifted by {moved.error:.3g} from "
            f"{moved.predecessor}, and max_drift is {most:g}."
        )


def benchmark(task: ModelTask, result: ModelResult) -> None:
    result.timings_from = None  # even if its plan is another model's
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


def reuse_timings(task: ModelTask, result: ModelResult) -> None:
    """Take the timings of the model's series, and verify the sizes that they recommend."""
    timed = timings.load(task, "benchmark").model
    assert timed is not None and timed.recommendation is not None
    _verify_recommended(task, result, timed.recommendation)
    for name in _TIMINGS:
        setattr(result, name, getattr(timed, name))
    result.timed_by = timed.timing_job
    _credit(task, result, timed)


def _credit(task: ModelTask, result: ModelResult, timed: ModelResult) -> None:
    has_same_name = (timed.checkpoint, timed.name) == (result.checkpoint, result.name)
    is_same = has_same_name and timed.source.sha256 == result.source.sha256
    result.timings_from = None if is_same else series.name_for(task, timed.checkpoint, timed.name)


def time_in_turn(
    task: InTurnTask, models: list[ModelTask], result: ChainResult, reuses: bool
) -> None:
    members = [(member, member.latest()[0]) for member in models]
    if failed := [record.name for _, record in members if record.status != "pass"]:
        result.cause = f"Not timed in turn, because {', '.join(failed)} did not pass."
        return
    pairs = [
        (Path(record.source.path), member.candidate, member.settings) for member, record in members
    ]
    files = {p: s for member in models for p, s in member.bases["benchmark"].files.items()}
    sources = [record.source for _, record in members]
    if reuses:
        timed = timings.load(task, IN_TURN).in_turn
        assert timed is not None and timed.recommendation is not None
        points, recommendation = timed.points, timed.recommendation
    else:
        with blame.on_replaced_files(files, *sources):
            alone = {record.name: [*record.benchmark, *record.search] for _, record in members}
            measured = time_models(pairs, task.settings, _log.info, alone)
        points, recommendation = [*measured.points, *measured.search], measured.recommendation
    for member, record in members:
        try:
            with blame.on_the_machine(), blame.on_replaced_files(files, record.source):
                _verify_recommended(member, record, recommendation)
        except MismatchError as error:
            record.status, record.cause, record.published = "fail", str(error), None
            publishing.withdraw(member, record.source)
            tasks.write(record, member.record("benchmark"))
            raise MismatchError(f"{record.name}: {error}") from error
    result.points = sorted(points, key=lambda point: point.batch)
    result.recommendation = recommendation
    if not reuses:
        _doubt_outpaced(task, result)


def _doubt_outpaced(task: InTurnTask, result: ChainResult) -> None:
    """The doubt goes into the records, so that the next run times those models again."""
    models = [model for model in map(task.model, task.candidates) if model.latest()[1] is None]
    records = [model.latest()[0] for model in models]
    before = [record.model_copy(deep=True) for record in records]
    mark_outpaced(records, [result])
    for model, record, earlier in zip(models, records, before, strict=True):
        if record != earlier:
            tasks.write(record, model.record("benchmark"))
            timings.doubt(model, record)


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
    stage.__name__: stage
    for stage in (
        *(fetch, source, convert, tune, optimize, verify, drift, benchmark),
        *(reuse_plan, reuse_timings),
    )
}
