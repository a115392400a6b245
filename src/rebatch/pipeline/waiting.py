"""Tell the user of a job that waits for its CPUs. Only its log knows, as it may run elsewhere."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rebatch.pipeline.tasks import IN_TURN
from rebatch.progress import WAITING

_TIMED_STAGES = ("tune", "benchmark", IN_TURN)
_SECONDS_BETWEEN_LOOKS = 3.0


class Waits:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._labels: dict[Path, str] = {}  # of the running jobs, by their logs
        self._thread: threading.Thread | None = None

    def begin(self, label: str, stage: str, log: Path) -> None:
        if stage in _TIMED_STAGES:
            self._labels[log] = label
            if self._thread is None:
                self._thread = threading.Thread(target=self._keep_looking, daemon=True)
                self._thread.start()

    def end(self, log: Path) -> None:
        self._labels.pop(log, None)

    def look(self) -> None:
        """Name each job whose log ends with its wait, once."""
        for log, label in self._labels.copy().items():
            with contextlib.suppress(OSError):  # the job is still queued
                if log.read_bytes().rstrip().endswith(WAITING.encode()):
                    self.end(log)
                    self._say(f"{label}: {WAITING}")

    def _keep_looking(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            self.look()
