"""rebatch's exceptions, and helpers for writing their messages.

An exception's class decides the exit status and which files a failed pipeline run keeps.
"""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path


class RebatchError(Exception):
    """A failure whose message is meant for the user."""

    exit_status = 2


class UsageError(RebatchError, ValueError):
    """An argument or a setting is wrong."""


class ModelError(RebatchError, ValueError):
    """A model is unreadable, cannot run, or has no batched form."""

    def __init__(self, message: str, files: Iterable[Path] = ()) -> None:
        """`files` are the external data files that caused the error, if any."""
        super().__init__(message)
        self.files = list(files)


@contextlib.contextmanager
def prefixed(context: str) -> Iterator[None]:
    """Put a sentence, such as one that names the file, in front of a `ModelError`'s message."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{context} {error}", error.files) from error


class MismatchError(RebatchError):
    """A model that rebatch produced returns other results than the model it was made from."""

    exit_status = 1


class LoopError(RebatchError):
    """A node needs a per-row loop, and loops were forbidden."""

    exit_status = 1


class SurroundingsError(RebatchError, RuntimeError):
    """The machine is at fault, not the model, so a retry may succeed."""

    exit_status = 3


def quoted(names: Iterable[object], most: int = 20) -> str:
    """List at most `most` names for a message, as in `'a', 'b' and 3 more`."""
    listed = [repr(str(name)) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest or "none"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the most similar known name, or "" if none is similar."""
    similar = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {similar[0]!r}?" if similar else ""


def require_known(names: Iterable[str], known: Iterable[str], setting: str, kind: str) -> None:
    """Raise a `UsageError` if a setting names something that the model does not have.

    `kind` says in the plural what the known names are, such as "inputs".
    """
    valid = list(dict.fromkeys(known))
    for name in names:
        if name not in valid:
            raise UsageError(
                f"{setting}: {name!r} is not among the model's {kind}, which are "
                f"{quoted(valid)}.{suggestion(str(name), valid)}"
            )
