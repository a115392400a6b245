"""What each stage does for one model. A stage adds its part to the model's record."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path

from rebatch import demo
from rebatch.benchmark import sweep
from rebatch.conversion import batch_model
from rebatch.errors import MismatchError, ModelError, SurroundingsError
from rebatch.files import layout, save, stamps
from rebatch.files.load import load
from rebatch.pipeline import publishing, tasks
from rebatch.pipeline.tasks import ChainTask, ModelTask
from rebatch.results import ChainResult, ModelResult, Recommendation, Verification
from rebatch.verification import verifier

_log = logging.getLogger("rebatch")


def source(task: ModelTask, result: ModelResult) -> None:
    """Make the ONNX file of a checkpoint that is not one yet."""
    path = task.folder / "source" / f"{task.found.name}.onnx"
    result.source.path = str(demo.write(task.found.name, path, task.settings.seed))


def convert(task: ModelTask, result: ModelResult) -> None:
    origin, path = result.source, Path(result.source.path)
    origin.stamps = origin.stamps | {str(path): stamps.stamp(path)}
    try:
        loaded = load(path)
    except ModelError as error:
        # Noted so that the model is tried again once the data file is there.
        origin.stamps |= {str(file): stamps.stamp(file) for file in error.files}
        raise
    files = [path, *loaded.data_files]
    origin.stamps |= {str(file): stamps.stamp(file) for file in loaded.data_files}
    origin.sha256, origin.bytes = stamps.sha256(files), sum(file.stat().st_size for file in files)
    model, result.conversion = batch_model(loaded, task.settings)
    save.save(model, task.candidate, task.settings.external_data)


def verify(task: ModelTask, result: ModelResult) -> None:
    result.batched_sha256 = stamps.sha256(layout.written_files(task.candidate))
    rows = task.folder / "failing_rows.npz"
    result.verification = verifier.run(
        Path(result.source.path), task.candidate, task.settings, rows
    )
    _require_pass(result.verification)


def publish(task: ModelTask, result: ModelResult) -> None:
    if stamps.sha256(layout.written_files(task.candidate)) != result.batched_sha256:
        raise SurroundingsError(
            f"{task.candidate} has changed since it was verified. Delete {task.folder}."
        )
    save.copy(task.candidate, task.published)
    publishing.note_publication(task, result.source)
    result.published = task.published.relative_to(task.outdir).as_posix()


def benchmark(task: ModelTask, result: ModelResult) -> None:
    measured = sweep.run(
        [(Path(result.source.path), task.candidate, task.settings)], task.settings, _log.info
    )
    _verify_recommended(task, result, measured.recommendation)
    result.benchmark, result.search, result.loop = measured.points, measured.search, measured.loop
    result.thread_sweep, result.recommendation = measured.thread_sweep, measured.recommendation


def chain(task: ChainTask, result: ChainResult) -> None:
    members = [(member, member.latest()[0]) for member in task.members]
    if failed := [record.name for _, record in members if record.status != "pass"]:
        result.cause = f"Not timed together, because {', '.join(failed)} did not pass."
        return
    pairs = [
        (Path(record.source.path), member.candidate, member.settings) for member, record in members
    ]
    measured = sweep.run(pairs, task.settings, _log.info)
    for member, record in members:
        try:
            _verify_recommended(member, record, measured.recommendation)
        except MismatchError as error:
            record.status, record.cause, record.published = "fail", str(error), None
            publishing.withdraw(member)
            tasks.write(record, member.record("benchmark"))
            raise MismatchError(f"{record.name}: {error}") from error
    result.points = sorted([*measured.points, *measured.search], key=lambda point: point.batch)
    result.recommendation = measured.recommendation


def _verify_recommended(
    task: ModelTask, result: ModelResult, recommendation: Recommendation
) -> None:
    original, rows = Path(result.source.path), task.folder / "failing_rows.npz"
    check = sweep.verify_sizes(
        sweep.recommended(recommendation), original, task.candidate, task.settings, rows
    )
    if (earlier := result.verification) is not None:
        sizes = {size.batch: size for size in (*check.sizes, *earlier.sizes)}
        earlier.sizes, earlier.mismatch = [sizes[batch] for batch in sorted(sizes)], check.mismatch
    _require_pass(check)


def _require_pass(verification: Verification) -> None:
    if verification.mismatch is not None:
        raise MismatchError(verification.mismatch.cause)


STAGES: dict[str, Callable[[ModelTask, ModelResult], None]] = {
    stage.__name__: stage for stage in (source, convert, verify, publish, benchmark)
}
