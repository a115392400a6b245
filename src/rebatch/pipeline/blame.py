"""Tell a fault of the machine, which a later run may not meet, from a fault of the model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rebatch.errors import RebatchError, SurroundingsError, is_fault_of_machine
from rebatch.files import stamps
from rebatch.results import Source


@contextlib.contextmanager
def on_the_machine() -> Iterator[None]:
    """Raise a `SurroundingsError` in place of an error that the machine has caused."""
    try:
        yield
    except RebatchError as error:
        if not isinstance(error, SurroundingsError) and is_fault_of_machine(error):
            raise SurroundingsError(str(error)) from error
        raise


@contextlib.contextmanager
def on_replaced_files(planned: dict[str, str], *sources: Source) -> Iterator[None]:
    """Give no verdict, good or bad, on files that were replaced before or during the work.

    `planned` holds the stamps that the controller saw of the files that the work reads.
    """
    before = {path: stamps.stamp(Path(path)) for path in planned}
    for path, stamp in before.items():
        if stamp == stamps.MISSING != planned[path]:
            raise SurroundingsError(
                f"{path} was there when the run started, but this host cannot find it."
            )
    known = {path for source in sources for path in source.stamps}
    for source in sources:
        if path_changed := replaced_file(source):
            raise _replaced(path_changed)
        before |= {path: stamps.stamp(Path(path)) for path in _files_of(source)}

    def check() -> None:
        # The work may have opened a model, and added the stamps of its files.
        opened = {p: s for source in sources for p, s in source.stamps.items() if p not in known}
        for path, stamp in (opened | before).items():
            if stamps.stamp(Path(path)) != stamp:
                raise _replaced(path)

    try:
        yield
    except Exception:
        check()
        raise
    check()


def replaced_file(source: Source) -> str | None:
    """A file of the original that no longer holds what was converted."""
    files = _files_of(source)
    changed = [path for path in files if stamps.stamp(Path(path)) != source.stamps[path]]
    with contextlib.suppress(OSError):
        if changed and stamps.sha256(map(Path, files)) == source.sha256:
            return None
    return changed[0] if changed else None


def _files_of(source: Source) -> list[str]:
    """The original and its data files. The stamps of a chain's models come before them."""
    paths = list(source.stamps)
    return paths[paths.index(source.path) :] if source.path in paths else []


def _replaced(path: str) -> SurroundingsError:
    return SurroundingsError(f"{path} was replaced or removed during the run.")
