"""What stands under `<outdir>/<checkpoint>`: verified models, none from an old source."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

from rebatch.files import layout, stamps
from rebatch.pipeline import tasks
from rebatch.pipeline.tasks import ModelTask
from rebatch.results import Source


class Publication(BaseModel):
    source: Source
    identity: str
    sizes: dict[str, int]  # of the published files, by their path in the checkpoint's folder


def _note(task: ModelTask) -> Path:
    return task.folder.parent / "published.json"


def _models(task: ModelTask) -> list[Path]:
    """The portable model, and those that may stand beside it."""
    return [task.published, *(layout.tied_path(task.published, kind) for kind in ("cpu", "cuda"))]


def publish(task: ModelTask, source: Source, tied: Path | None) -> None:
    for earlier in _models(task)[1:]:
        layout.remove_model(earlier)
    from rebatch.files import save  # planning uses this module too, and must not import onnx

    for model in filter(None, (task.candidate, tied)):
        save.copy(model, task.published.with_name(model.name))
    _note_publication(task, source)


def _note_publication(task: ModelTask, source: Source) -> None:
    files = [
        file for model in _models(task) if model.exists() for file in layout.written_files(model)
    ]
    sizes = {str(file.relative_to(task.published.parent)): file.stat().st_size for file in files}
    tasks.write(Publication(source=source, identity=task.identity, sizes=sizes), _note(task))


def is_intact(task: ModelTask) -> bool:
    """False if somebody has deleted or cut the published copy."""
    note = tasks.read(Publication, _note(task))
    files = {
        task.published.parent / name: size for name, size in (note.sizes if note else {}).items()
    }
    return all(file.is_file() and file.stat().st_size == size for file, size in files.items())


def withdraw(task: ModelTask) -> None:
    for model in _models(task):
        layout.remove_model(model)
    _note(task).unlink(missing_ok=True)


def withdraw_if_replaced(task: ModelTask, source: Source) -> None:
    """For a run that could not finish: a copy that was published from this same source stays."""
    note = tasks.read(Publication, _note(task))
    if note is None or (source.sha256 and source.sha256 == note.source.sha256):
        return
    if source.sha256 or not _still_holds(note, task):
        withdraw(task)


def _still_holds(note: Publication, task: ModelTask) -> bool:
    if task.found.kind != "file":
        return note.identity == task.identity
    source = note.source
    files = [Path(path) for path in source.stamps]
    if files[:1] != [Path(task.found.location)] or not all(file.is_file() for file in files):
        return False
    return stamps.unchanged(source.stamps) or stamps.sha256(files) == source.sha256
