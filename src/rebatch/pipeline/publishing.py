"""Keep `<outdir>/<checkpoint>` to verified models, and remove those whose source has changed."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from rebatch.errors import SurroundingsError
from rebatch.files import install, layout, stamps
from rebatch.pipeline import blame, tasks
from rebatch.pipeline.ownership import Ledger
from rebatch.pipeline.tasks import ModelTask
from rebatch.results import ModelResult, Source


class Publication(BaseModel):
    source: Source
    identity: str
    sizes: dict[str, int]  # of the published files, by their path in the checkpoint's folder
    # The first release recorded only the sizes.
    stamps: dict[str, str] = {}
    sha256: dict[str, str] = {}  # of each published model with its data files, by its name


def _record_path(task: ModelTask) -> Path:
    return task.home / "published.json"


def publish(task: ModelTask, result: ModelResult) -> None:
    """A published file that already is the verified one is left untouched."""
    made, verified = result.optimization, {task.candidate: result.batched_sha256}
    if made is not None and made.tied_file:
        verified[task.folder("optimize") / made.tied_file] = made.tied_sha256
    for path, digest in verified.items():
        if layout.digest(path) != digest:
            raise SurroundingsError(
                f"{path} has changed since it was verified. Delete {task.home}."
            )
    for path, digest in reversed(verified.items()):
        if layout.digest(target := task.published.with_name(path.name)) != digest:
            if Ledger(task.outdir).is_in_the_way(target):  # it came after the run was planned
                raise SurroundingsError(
                    f"No record shows that rebatch wrote {target}. Move it away."
                )
            install.copy(path, target)
    digests = {path.name: str(digest) for path, digest in verified.items()}
    _remove_own(task, (model for model in task.published_models if model.name not in digests))
    files = _files(task, digests)
    publication = Publication(
        source=result.source,
        identity=task.identity,
        sizes={name: file.stat().st_size for name, file in files.items()},
        stamps={name: stamps.stamp(file) for name, file in files.items()},
        sha256=digests,
    )
    tasks.write(publication, _record_path(task))
    result.published = task.published.relative_to(task.outdir).as_posix()


def _remove_own(task: ModelTask, models: Iterable[Path]) -> None:
    for model in filter(Ledger(task.outdir).owns, models):
        layout.remove_model(model)


def _files(task: ModelTask, models: Iterable[str]) -> dict[str, Path]:
    folder = task.published.parent
    files = (file for name in models for file in layout.written_files(folder / name))
    return {str(file.relative_to(folder)): file for file in files}


def is_intact(task: ModelTask) -> bool:
    """False if a published file is gone or holds something else. Only one whose stamp has changed
    is read."""
    if (publication := tasks.read(Publication, _record_path(task))) is None:
        return True
    folder = task.published.parent
    for name, size in publication.sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return False
    if all(stamps.stamp(folder / name) == stamp for name, stamp in publication.stamps.items()):
        return True
    return all(
        layout.digest(folder / name) == digest for name, digest in publication.sha256.items()
    )


def is_recorded(task: ModelTask) -> bool:
    return tasks.read(Publication, _record_path(task)) is not None


def withdraw(task: ModelTask) -> None:
    _remove_own(task, task.published_models)
    _record_path(task).unlink(missing_ok=True)


def withdraw_if_replaced(task: ModelTask, source: Source) -> None:
    """After a run that could not finish, keep the published copy only if its source is the same."""
    publication = tasks.read(Publication, _record_path(task))
    if publication is None:
        return
    if source.sha256:
        is_same = source.sha256 == publication.source.sha256 and not blame.replaced_file(source)
    else:
        is_same = _source_is_unchanged(publication, task)
    if not is_same:
        withdraw(task)


def _source_is_unchanged(publication: Publication, task: ModelTask) -> bool:
    if task.found.kind != "file":
        # The model that rebatch made in an earlier version's folder is gone, and does not count.
        given = {
            path: stamp
            for path, stamp in publication.source.stamps.items()
            if not Path(path).is_relative_to(task.home)
        }
        return publication.identity == task.identity and stamps.unchanged(given)
    source = publication.source
    files = [Path(path) for path in source.stamps]
    if files[:1] != [Path(task.found.location)] or not all(file.is_file() for file in files):
        return False
    return stamps.unchanged(source.stamps) or stamps.sha256(files) == source.sha256
