"""The files of one submission, through which a later controller finds the job again."""

from __future__ import annotations

import contextlib
import fcntl
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Ticket:
    stem: Path
    work: str  # the same for submissions that would do the same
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
        content = {"work": self.work, "outputs": self.outputs, "job_id": self.job_id}
        self.file("new").write_text(json.dumps(content))
        self.file("new").replace(self.file("json"))

    def exit_status(self) -> int | None:
        text = self.read("exit").strip()
        return int(text) if text.isdigit() else None

    def has_outputs(self) -> bool:
        return bool(self.outputs) and all(Path(path).exists() for path in self.outputs)

    def void(self) -> None:
        """Make the job end as it starts, for when `qdel` cannot reach it."""
        self.file("void").touch()

    def close(self) -> None:
        for suffix in ("json", "sh", "exit"):
            self.file(suffix).unlink(missing_ok=True)


def claim(folder: Path, held: contextlib.ExitStack) -> bool:
    """Take a run's folder, unless its controller is alive. The lock goes with a killed one."""
    try:
        fcntl.flock(held.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # Lustre may be mounted without locks
        return True
    return True


def abandoned(root: Path, held: contextlib.ExitStack) -> Iterator[Ticket]:
    for folder in sorted({path.parent for path in root.glob("*/*.json")}):
        if claim(folder, held):
            for path in sorted(folder.glob("*.json")):
                with contextlib.suppress(OSError, ValueError, TypeError):
                    yield Ticket(path.with_suffix(""), **json.loads(path.read_text()))
