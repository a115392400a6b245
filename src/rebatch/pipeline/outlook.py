"""How each model of a run stands against the last run in the same results folder."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from rebatch.files import layout
from rebatch.pipeline.ownership import Ledger
from rebatch.pipeline.versioning import Redo


class Outlook(BaseModel):
    checkpoint: str
    name: str
    state: Literal["new", "changed", "unchanged", "no longer listed"]
    redo: list[Redo] = []  # in the order in which the stages run
    published: Path | None = None  # the published file that was there before the run


def no_longer_listed(outdir: Path, listed: Collection[tuple[str, str]]) -> Iterator[Outlook]:
    """The models that earlier runs have published, and whose files stay although they are gone
    from the config. `listed` holds the checkpoint and the name of each model that is in it."""
    for checkpoint, name in sorted((one.checkpoint, one.name) for one in Ledger(outdir).all()):
        published = outdir / checkpoint / layout.batched_name(name)
        if (checkpoint, name) not in listed and published.exists():
            yield Outlook(
                checkpoint=checkpoint, name=name, state="no longer listed", published=published
            )
