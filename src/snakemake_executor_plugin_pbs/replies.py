"""What PBS answers. Sites differ in their status codes, so the words count too."""

from __future__ import annotations

import re
from dataclasses import dataclass

Attributes = dict[str, str]

TIMED_OUT = 124
IN_HISTORY = 35
_UNKNOWN_JOB = 153
_QUEUE_FULL = 38
_SERVER_DOWN = 162
_DOWN_WORDS = re.compile(
    r"cannot connect|connection refused|communication failure|unable to contact", re.IGNORECASE
)
_FULL_WORDS = re.compile(r"would exceed .*limit|maximum number of jobs", re.IGNORECASE)
_STUCK_WORDS = re.compile(r"can never run|too many failed attempts", re.IGNORECASE)
_KILL_LINE = re.compile(r"PBS: job killed.*|Cgroup mem\w* limit exceeded.*|JOB \S+ .*CANCELLED.*")
_LIMITS = {"-29": "walltime", "-27": "memory"}


@dataclass(frozen=True)
class Reply:
    status: int
    stdout: str = ""
    stderr: str = ""

    @property
    def words(self) -> str:
        return " ".join(f"{self.stderr} {self.stdout}".split()) or f"status {self.status}"

    @property
    def server_down(self) -> bool:
        return self.status in (_SERVER_DOWN, TIMED_OUT) or (
            self.status != 0 and _DOWN_WORDS.search(self.words) is not None
        )

    @property
    def queue_full(self) -> bool:
        return self.status == _QUEUE_FULL or _FULL_WORDS.search(self.words) is not None

    @property
    def lists_all_jobs(self) -> bool:
        """Whether a job that this reply of `qstat` leaves out has really left the server."""
        return self.status in (0, IN_HISTORY, _UNKNOWN_JOB) and not _DOWN_WORDS.search(self.stderr)


def submitted_id(reply: Reply) -> str | None:
    """Sites print notices around the id."""
    ids = re.findall(r"^\s*(\d+(?:\.[\w.@-]+)?)\s*$", reply.stdout, re.MULTILINE)
    return ids[-1] if ids and reply.status == 0 else None


def number(job_id: str) -> str:
    """`qsub` and `qstat` may spell the server's name in an id differently."""
    return job_id.partition(".")[0]


def parse_qstat(text: str) -> dict[str, Attributes]:
    """The jobs of `qstat -f`, by number. PBS folds long values onto lines that start with a tab,
    which is how Slurm's wrapper starts every line, so each job's first line sets the indent."""
    jobs: dict[str, Attributes] = {}
    for record in re.split(r"^Job Id:\s*", text, flags=re.MULTILINE)[1:]:
        job_id, _, body = record.partition("\n")
        if not body.startswith("\t"):
            body = body.replace("\n\t", "")
        pairs = re.findall(r"^[ \t]+([\w.]+) = (.*)$", body, re.MULTILINE)
        jobs[number(job_id.strip())] = {name: value.strip() for name, value in pairs}
    return jobs


def has_ended(job: Attributes) -> bool:
    """A state that is not known here counts as alive. Only the marker can say success."""
    return job.get("job_state") in ("C", "F", "X")


def why_stuck(job: Attributes) -> str | None:
    comment = job.get("comment", "")
    return comment if job.get("job_state") in ("Q", "H") and _STUCK_WORDS.search(comment) else None


def why_killed(job: Attributes, output: str) -> str | None:
    """From the last attributes seen or, where history is off, from the job's output."""
    status = job.get("Exit_status", job.get("exit_status", ""))
    if limit := _LIMITS.get(status):
        asked = job.get(f"Resource_List.{'mem' if limit == 'memory' else limit}")
        return f"it exceeded its {limit}" + (f" of {asked}" if asked else "")
    if lines := _KILL_LINE.findall(output):
        return lines[-1].strip("* ")
    if status.lstrip("-").isdigit() and not 0 <= int(status) < 256:
        return f"its exit status is {status}"
    return None
