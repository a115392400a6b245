"""Keep `<outdir>/<checkpoint>` to verified models.

A file goes when its own source no longer passes. If that source is replaced by one that does not
pass, the file stays as the last good one.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path

from rebatch.errors import SurroundingsError
from rebatch.files import install, layout, marks, stamps
from rebatch.pipeline import blame, tasks
from rebatch.pipeline.discovery import FoundModel
from rebatch.pipeline.ownership import Ledger
from rebatch.pipeline.tasks import ModelTask, Publication
from rebatch.results import LastGood, ModelResult, Source


def _publication(task: ModelTask) -> Publication | None:
    return Ledger(task.outdir).get(task.found.checkpoint, task.found.name)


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
    if task.stages[-1] != "publish":
        _set_aside(task, result.source)
    for path, digest in reversed(verified.items()):
        if layout.digest(target := task.published.with_name(path.name)) != digest:
            if Ledger(task.outdir).is_in_the_way(target):  # it came after the run was planned
                raise SurroundingsError(
                    f"No record shows that rebatch wrote {target}. Move it away."
                )
            install.copy(path, target)
    digests = {path.name: str(digest) for path, digest in verified.items()}
    _remove_own(task, (model for model in task.published_models if model.name not in digests))
    _record(task, result.source, task.identity, digests)
    result.published = task.published.relative_to(task.outdir).as_posix()


def _record(task: ModelTask, source: Source, identity: str, digests: dict[str, str]) -> None:
    folder = task.published.parent
    files = (file for name in digests for file in layout.written_files(folder / name))
    publication = Publication(
        checkpoint=task.found.checkpoint,
        name=task.found.name,
        source=source,
        identity=identity,
        sha256=digests,
        stamps={str(file.relative_to(folder)): stamps.stamp(file) for file in files},
    )
    Ledger(task.outdir).put(publication)


def _aside(task: ModelTask) -> Path:
    return task.folder("publish") / "last_good"


def _set_aside(task: ModelTask, source: Source) -> None:
    """Keep an earlier source's file, since this one may yet fail at the recommended sizes."""
    publication = _publication(task)
    if publication and publication.source.sha256 != source.sha256 and is_intact(task):
        for name in publication.sha256:
            install.copy(task.published.with_name(name), _aside(task) / name)
        tasks.write(publication, _aside(task) / "published.json")


def drop_last_good(task: ModelTask) -> None:
    """The model has passed its last check."""
    shutil.rmtree(_aside(task), ignore_errors=True)


def _remove_own(task: ModelTask, models: Iterable[Path]) -> None:
    for model in filter(Ledger(task.outdir).owns, models):
        layout.remove_model(model)


def is_intact(task: ModelTask) -> bool:
    """False if a published file is gone or holds something else. Only one whose stamp has changed
    is read."""
    publication = _publication(task)
    return publication is None or _is_in_place(publication, task.published.parent)


def _is_in_place(publication: Publication, folder: Path) -> bool:
    if publication.stamps and stamps.unchanged(
        {str(folder / name): stamp for name, stamp in publication.stamps.items()}
    ):
        return True
    return all(
        layout.digest(folder / name) == digest for name, digest in publication.sha256.items()
    )


def holds(task: ModelTask, result: ModelResult) -> bool:
    """Whether the published file is that of this result's source, as far as it is known."""
    publication = _publication(task)
    if publication is None or blame.replaced_file(result.source):
        return False
    return _is_of(publication, task, result.source)


def last_good(outdir: Path, found: FoundModel) -> LastGood | None:
    publication = Ledger(outdir).get(found.checkpoint, found.name)
    if publication is None or not _is_in_place(publication, outdir / found.checkpoint):
        return None
    path = f"{found.checkpoint}/{layout.batched_name(found.name)}"
    return LastGood(path=path, source=publication.source)


def withdraw(task: ModelTask, source: Source) -> None:
    """`source` has not passed. Remove the published file if it was made from that one."""
    ledger, names = Ledger(task.outdir), (task.found.checkpoint, task.found.name)
    if (publication := _publication(task)) is None:
        origin = marks.source(task.published, marks.CONVERTED)
        if origin and origin[1] != source.sha256:
            return
    elif not _is_of(publication, task, source):
        if not is_intact(task):
            ledger.remove(*names)
        return
    _remove_own(task, task.published_models)
    ledger.remove(*names)
    earlier = tasks.read(Publication, _aside(task) / "published.json")
    if earlier and not any(task.published.with_name(name).exists() for name in earlier.sha256):
        for name in earlier.sha256:
            install.copy(_aside(task) / name, task.published.with_name(name))
        _record(task, earlier.source, earlier.identity, earlier.sha256)
    drop_last_good(task)


def _is_of(publication: Publication, task: ModelTask, source: Source) -> bool:
    has_same_hash = source.sha256 == publication.source.sha256
    if source.sha256 and task.found.kind == "file":
        return has_same_hash
    return has_same_hash or _source_is_unchanged(publication, task)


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
