"""What `rebatch run` and the controller that it starts tell each other, through one folder."""

from __future__ import annotations

import os
from pathlib import Path

from rebatch.pipeline import tasks
from rebatch.results import Summary

VERBOSE_VARIABLE = "REBATCH_VERBOSE"
_FOLDER_VARIABLE = "REBATCH_RUN_FOLDER"


class Handover:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.stderr = folder / "stderr.log"  # of the controller and its local jobs
        self.summary = folder / "concluded.json"  # exists once this run has a summary
        self.planned = folder / "planned.json"  # what a dry run would do

    @staticmethod
    def received() -> Handover | None:
        """None under a plain `snakemake`."""
        folder = os.environ.pop(_FOLDER_VARIABLE, None)
        return Handover(Path(folder)) if folder else None

    def begin(self, verbose: bool) -> dict[str, str]:
        """Forget the last run, and return the controller's environment."""
        for earlier in (self.stderr, self.summary):
            earlier.unlink(missing_ok=True)
        own = {_FOLDER_VARIABLE: str(self._folder)} | ({VERBOSE_VARIABLE: "1"} if verbose else {})
        return os.environ | own

    def conclude(self, summary: Summary, stored: Path) -> None:
        """Hand over the text of `stored`, unless this run could not write that file."""
        if (written := tasks.read(Summary, stored)) and written.models == summary.models:
            self.summary.write_bytes(stored.read_bytes())
        else:
            tasks.write(summary, self.summary)

    def read_stderr(self) -> str:
        return self.stderr.read_text("utf-8", "replace") if self.stderr.exists() else ""
