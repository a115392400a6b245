"""Show on stderr that a long command is at work, and at what."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from rebatch.progress import Progress
from rebatch.report.wording import printable, tell

QUIET_SECONDS = 10.0  # when piped, a shorter run prints nothing, and lines are this far apart
REPEAT_SECONDS = 60.0  # a step that takes longer than this is named again


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Progress]:
    """A spinner on a terminal, and plain lines elsewhere. The callback names the current step."""
    console = Console(stderr=True)
    with _spinner(activity, console) if console.is_interactive else _lines(activity) as show:
        yield lambda step: show(f"{activity}: {step}")


@contextlib.contextmanager
def _spinner(activity: str, console: Console) -> Iterator[Progress]:
    text = bars.TextColumn("{task.description}", markup=False)
    columns = bars.SpinnerColumn("line"), bars.TimeElapsedColumn(), text
    # Redrawn rarely, to leave the CPUs to what is being timed.
    with bars.Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(printable(activity), total=None)
        yield lambda line: bar.update(task, description=printable(line))


@contextlib.contextmanager
def _lines(activity: str) -> Iterator[Progress]:
    current, started, done = activity, time.monotonic(), threading.Event()

    def note(line: str) -> None:
        nonlocal current
        current = line

    def keep_printing() -> None:
        shown, shown_at = "", 0.0
        while not done.wait(QUIET_SECONDS):
            line, seconds = current, time.monotonic() - started
            if line != shown or seconds - shown_at >= REPEAT_SECONDS:
                shown, shown_at = line, seconds
                with contextlib.suppress(OSError):  # a closed pipe must not stop the work
                    tell(f"[{seconds:.0f} s] {line}")

    printer = threading.Thread(target=keep_printing, daemon=True)
    printer.start()
    try:
        yield note
    finally:
        done.set()
        printer.join()
