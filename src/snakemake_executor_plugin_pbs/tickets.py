"""Record each submission on disk, so that a later run can find the jobs of a killed one."""

from __future__ import annotations

import contextlib
import fcntl
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Ticket:
    """One submission, whose files are named `stem` plus a suffix.

    `json` holds these fields, `sh` the job script, `out` the job's output and `exit` its exit
    status. `void` exists if the job was cancelled.
    """

    stem: Path
    fingerprint: str  # from `jobs.fingerprint`, and saved under the key "work"
    outputs: list[str]
    job_id: str | None = None

    def file(self, suffix: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{suffix}")

    def read(self, suffix: str) -> str:
        try:
            return self.file(suffix).read_text(errors="replace")
        except OSError:
            return ""

    def save(self) -> None:
        content = {"work": self.fingerprint, "outputs": self.outputs, "job_id": self.job_id}
        self.file("new").write_text(json.dumps(content))
        self.file("new").replace(self.file("json"))

    def exit_status(self) -> int | None:
        text = self.read("exit").strip()
        return int(text) if text.isdigit() else None

    def has_outputs(self) -> bool:
        return bool(self.outputs) and all(Path(path).exists() for path in self.outputs)

    def cancel(self) -> None:
        """Make the job exit as soon as it starts, in case `qdel` cannot delete it."""
        self.file("void").touch()

    def close(self) -> None:
        for suffix in ("json", "sh", "exit"):
            self.file(suffix).unlink(missing_ok=True)


def claim(folder: Path, locks: contextlib.ExitStack) -> bool:
    """Lock a run's folder, or return False if that run is alive. A killed run holds no lock."""
    try:
        fcntl.flock(locks.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # Lustre may be mounted without locks
        return True
    return True


def abandoned(root: Path, locks: contextlib.ExitStack) -> Iterator[Ticket]:
    """Yield the tickets of runs that are no longer alive, and lock their folders."""
    for folder in sorted({path.parent for path in root.glob("*/*.json")}):
        if claim(folder, locks):
            for path in sorted(folder.glob("*.json")):
                with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                    saved = json.loads(path.read_text())
                    yield Ticket(
                        path.with_suffix(""), saved["work"], saved["outputs"], saved["job_id"]
                    )
