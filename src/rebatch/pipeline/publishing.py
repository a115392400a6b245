"""Keep `<outdir>/<checkpoint>` to verified models, and remove those whose source has changed."""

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


def _record_path(task: ModelTask) -> Path:
    return task.folder.parent / "published.json"


def _models(task: ModelTask) -> list[Path]:
    """The portable model, and the optimised ones for single providers that may be beside it."""
    return [task.published, *(layout.tied_path(task.published, kind) for kind in ("cpu", "cuda"))]


def publish(task: ModelTask, source: Source, tied: Path | None) -> None:
    for earlier in _models(task)[1:]:
        layout.remove_model(earlier)
    from rebatch.files import save  # planning uses this module too, and must not import onnx

    for model in filter(None, (task.candidate, tied)):
        save.copy(model, task.published.with_name(model.name))
    _record_publication(task, source)


def _record_publication(task: ModelTask, source: Source) -> None:
    files = [
        file for model in _models(task) if model.exists() for file in layout.written_files(model)
    ]
    sizes = {str(file.relative_to(task.published.parent)): file.stat().st_size for file in files}
    tasks.write(Publication(source=source, identity=task.identity, sizes=sizes), _record_path(task))


def is_intact(task: ModelTask) -> bool:
    """False if the published copy has been deleted or truncated."""
    publication = tasks.read(Publication, _record_path(task))
    files = {
        task.published.parent / name: size
        for name, size in (publication.sizes if publication else {}).items()
    }
    return all(file.is_file() and file.stat().st_size == size for file, size in files.items())


def withdraw(task: ModelTask) -> None:
    for model in _models(task):
        layout.remove_model(model)
    _record_path(task).unlink(missing_ok=True)


def withdraw_if_replaced(task: ModelTask, source: Source) -> None:
    """After a run that could not finish, keep the published copy only if its source is the same."""
    publication = tasks.read(Publication, _record_path(task))
    if publication is None or (source.sha256 and source.sha256 == publication.source.sha256):
        return
    if source.sha256 or not _source_is_unchanged(publication, task):
        withdraw(task)


def _source_is_unchanged(publication: Publication, task: ModelTask) -> bool:
    if task.found.kind != "file":
        # The model that rebatch made in an earlier version's folder is gone, and does not count.
        given = {
            path: stamp
            for path, stamp in publication.source.stamps.items()
            if not Path(path).is_relative_to(task.folder.parent)
        }
        return publication.identity == task.identity and stamps.unchanged(given)
    source = publication.source
    files = [Path(path) for path in source.stamps]
    if files[:1] != [Path(task.found.location)] or not all(file.is_file() for file in files):
        return False
    return stamps.unchanged(source.stamps) or stamps.sha256(files) == source.sha256
