"""The callback through which a long-running function reports its current activity."""

from collections.abc import Callable

Progress = Callable[[str], None]
WAITING = "Waiting for another benchmark or tuning run on the same CPUs to finish."


def silent(activity: str) -> None:
    """Ignore the report. This is the default callback."""
