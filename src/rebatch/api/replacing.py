"""Decide whether a command may write over an existing model.

A shell turns `rebatch convert models/*.onnx` into a source and a destination when the folder holds
two models, so a destination that exists may well be somebody's only copy of another model. Neither
its name nor its results show otherwise: a user's own export with a dynamic batch has the same.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from rebatch.errors import ModelError, UsageError
from rebatch.files import atomic, marks, save
from rebatch.files.load import load

FORCE = (
    "To replace it, add --force. A second path is the destination: to process several models, "
    "give them one at a time."
)


def check_replaceable(source: Path, destination: Path, mark: str, way_out: str = FORCE) -> None:
    """Refuse a destination that holds anything but a model with this `mark`, made from `source`."""
    if not atomic.would_destroy(destination):
        return
    name, sha256 = marks.source(destination, mark) or (None, None)
    if name == source.name:  # this is enough, since a checkpoint is often retrained in place
        return
    with contextlib.suppress(ModelError):
        original = load(source)
        save.check_destination(destination, original.files)
        if sha256 and sha256 == original.sha256:
            return
    raise UsageError(
        f"{destination} exists, and its metadata does not show it to be an earlier output of "
        f"{source}, so it was left alone. {way_out}"
    )
