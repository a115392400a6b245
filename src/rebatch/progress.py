"""How long work tells its caller what it is doing."""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(activity: str) -> None:
    """The default, for a caller who does not watch."""
