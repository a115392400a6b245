"""Open a results folder that release 0.1 or 0.2 has written.

Its cached stages are redone, as after any upgrade. What has to be carried over is which files it
published, since those of 0.1 do not show that themselves.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from rebatch.pipeline import tasks
from rebatch.pipeline.tasks import Publication
from rebatch.results import ModelResult, Summary


def publications(outdir: Path) -> Iterator[Publication]:
    """The summary is gone if its run was killed, and leaves out what is no longer listed."""
    records = (outdir / tasks.WORK).glob("*/*/publish.json")
    jobs = filter(None, (tasks.read(ModelResult, record) for record in records))
    summary = tasks.read(Summary, outdir / "summary.json")
    for model in (*jobs, *(summary.models if summary else ())):
        if model.published and model.batched_sha256:
            digests = {Path(model.published).name: model.batched_sha256}
            if (made := model.optimization) and made.tied_file and made.tied_sha256:
                digests[made.tied_file] = made.tied_sha256
            yield Publication(
                checkpoint=model.checkpoint,
                name=model.name,
                source=model.source,
                identity="",
                sha256=digests,
                stamps={},
            )
