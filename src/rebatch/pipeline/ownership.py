"""Which models in a results folder rebatch published. A run replaces and deletes no others."""

from __future__ import annotations

import functools
from pathlib import Path

from pydantic import RootModel

from rebatch.files import atomic, layout, marks
from rebatch.pipeline import tasks
from rebatch.results import ModelResult, Summary

_Hashes = RootModel[dict[str, str]]  # of each published model, by its path in the results folder


class Ledger:
    """A model is rebatch's if its metadata says so. The first release wrote no metadata, so its
    models are known by their hashes in summary.json and in the records of their jobs."""

    def __init__(self, outdir: Path) -> None:
        self._outdir, self._saved = outdir, outdir / tasks.WORK / "hashes.json"

    @functools.cached_property
    def _hashes(self) -> dict[str, str]:
        saved = tasks.read(_Hashes, self._saved)
        hashes = saved.root if saved else {}
        summary = tasks.read(Summary, self._outdir / "summary.json")
        # The summary is gone if its run was killed, and leaves out what is no longer listed.
        records = self._saved.parent.glob("*/*/publish.json")
        jobs = filter(None, (tasks.read(ModelResult, record) for record in records))
        for model in (*jobs, *(summary.models if summary else ())):
            if model.published and model.batched_sha256:
                hashes[model.published] = model.batched_sha256
                if (made := model.optimization) and made.tied_file and made.tied_sha256:
                    tied = Path(model.published).parent / made.tied_file
                    hashes[tied.as_posix()] = made.tied_sha256
        return hashes

    def save(self) -> None:
        """Keep the hashes, before a run deletes the files that hold them."""
        tasks.write(_Hashes(self._hashes), self._saved)

    def lists(self, model: Path) -> bool:
        """Whether a run published these bytes at this path."""
        if not (model.is_relative_to(self._outdir) and model.is_file()):
            return False
        recorded = self._hashes.get(model.relative_to(self._outdir).as_posix())
        return recorded is not None and recorded == layout.digest(model)

    def owns(self, model: Path) -> bool:
        return marks.is_marked(model) or self.lists(model)

    def is_in_the_way(self, model: Path) -> bool:
        """Whether publishing to this path would destroy somebody else's file."""
        return atomic.would_destroy(model) and not self.owns(model)
