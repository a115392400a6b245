"""Which models in a results folder rebatch published. A run replaces and deletes no others."""

from __future__ import annotations

import functools
from pathlib import Path

from rebatch.files import atomic, layout, marks, stamps
from rebatch.pipeline import migrations, tasks
from rebatch.pipeline.tasks import Publication


class Ledger:
    """A model is rebatch's if its metadata says so, or a record here has its hash."""

    def __init__(self, outdir: Path) -> None:
        self._outdir, self._folder = outdir, outdir / tasks.WORK / "published"

    def _path(self, checkpoint: str, name: str) -> Path:
        return self._folder / f"{stamps.short_hash(checkpoint, name, digits=16)}.json"

    @functools.cached_property
    def _migrated(self) -> dict[Path, Publication]:
        """Planning writes nothing, so these are held here until a run starts."""
        found = () if self._folder.exists() else migrations.publications(self._outdir)
        return {self._path(one.checkpoint, one.name): one for one in found}

    def save_migrated(self) -> None:
        if not self._folder.exists():
            with atomic.staging(self._folder) as staged:
                staged.mkdir()
                for path, publication in self._migrated.items():
                    tasks.write(publication, staged / path.name)
                staged.rename(self._folder)

    def all(self) -> list[Publication]:
        stored = (tasks.read(Publication, path) for path in self._folder.glob("*.json"))
        return [*self._migrated.values(), *filter(None, stored)]

    def get(self, checkpoint: str, name: str) -> Publication | None:
        path = self._path(checkpoint, name)
        return self._migrated.get(path) or tasks.read(Publication, path)

    def put(self, publication: Publication) -> None:
        tasks.write(publication, self._path(publication.checkpoint, publication.name))

    def remove(self, checkpoint: str, name: str) -> None:
        self._path(checkpoint, name).unlink(missing_ok=True)

    def lists(self, model: Path) -> bool:
        """Whether a run published these bytes at this path."""
        if model.parent.parent != self._outdir or not model.is_file():
            return False
        publication = self.get(model.parent.name, layout.source_stem(model) or "")
        return bool(publication and publication.sha256.get(model.name, "") == layout.digest(model))

    def owns(self, model: Path) -> bool:
        return marks.is_marked(model) or self.lists(model)

    def is_in_the_way(self, model: Path) -> bool:
        """Whether publishing to this path would destroy somebody else's file."""
        return atomic.would_destroy(model) and not self.owns(model)
