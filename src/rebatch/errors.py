"""rebatch's exceptions, and helpers for writing their messages.

An exception's class decides the exit status and which files a failed pipeline run keeps.
"""

from __future__ import annotations

import contextlib
import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rebatch.numbered import fold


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


class MismatchError(RebatchError):
    """A model that rebatch produced returns other results than the model it was made from."""

    exit_status = 1


class LoopError(RebatchError):
    """A node needs a per-row loop, and loops were forbidden."""

    exit_status = 1


class SurroundingsError(RebatchError, RuntimeError):
    """The machine is at fault, not the model, so a retry may succeed."""

    exit_status = 3


@contextlib.contextmanager
def prefixed(context: str) -> Iterator[None]:
    """Put a sentence, such as one that names the file, in front of an error about a model."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{context} {error}", error.files) from error
    except LoopError as error:
        raise LoopError(f"{context} {error}") from error


# A path that names nothing, or the wrong kind of thing, is wrong on every machine.
_WRONG_PATH = {None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
# Compiled libraries report these only as text.
_MACHINE_FAULT = re.compile(
    r"bad_alloc|Cannot allocate memory|No space left on device|Disk quota exceeded|"
    r"Input/output error|Stale file handle|Too many open files|Resource temporarily unavailable|"
    r"pthread_create failed|Failed to load library|cannot open shared object file"
)


def is_fault_of_machine(error: BaseException | None) -> bool:
    """Whether an error, or one that caused it, comes from memory, a disk or a missing library."""
    if error is None:
        return False
    return (
        isinstance(error, SurroundingsError | MemoryError | ImportError)
        or (isinstance(error, OSError) and error.errno not in _WRONG_PATH)
        or bool(_MACHINE_FAULT.search(str(error)))
        or is_fault_of_machine(error.__cause__)
    )


def require_utf8(value: object, kind: type[RebatchError] = UsageError) -> None:
    """Refuse a name that onnxruntime and JSON cannot take, also inside a list or a mapping."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            require_utf8(item, kind)
    elif isinstance(value, str | Path) and (shown := escaped(value)) != str(value):
        raise kind(f"The name {shown} is not valid UTF-8. Rename the file or folder.")


def escaped(name: str | Path) -> str:
    r"""A file's name, with each byte that is not UTF-8 written as in `caf\xe9`."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:x}", str(name))


def quoted(names: Iterable[object], most: int = 20) -> str:
    """List at most `most` names for a message, as in `'a', 'b' and 3 more`."""
    listed = [repr(name) for name in fold(map(str, names))]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest or "none"


def counted(count: int, noun: str) -> str:
    """As in `1 row` and `4,096 rows`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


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
