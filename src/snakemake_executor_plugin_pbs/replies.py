"""Parse the replies of PBS. Exit statuses differ between sites, so messages are matched too."""

from __future__ import annotations

import re
from dataclasses import dataclass

Attributes = dict[str, str]

# Exit statuses of qsub, qstat and qdel. TIMED_OUT is the plugin's own.
TIMED_OUT = 124
IN_HISTORY = 35
_UNKNOWN_JOB = 153
_QUEUE_FULL = 38
_OVER_RESOURCE_LIMIT = 39
_SERVER_DOWN = 162
_CONNECTION_BROKEN = 183
_SERVER_STOPPING = 212
_OUTAGES = (_SERVER_DOWN, _CONNECTION_BROKEN, _SERVER_STOPPING, TIMED_OUT)
_DOWN_MESSAGE = re.compile(
    r"cannot connect|connection refused|communication failure|unable to contact"
    r"|end of file|premature end of message|server shutting down|too busy|\btime out\b"
    r"|batch protocol error",
    re.IGNORECASE,
)
# Torque reports this after "cannot connect", but waiting does not help.
_HOST_MESSAGE = re.compile(r"access from host not allowed|not authorized from host", re.IGNORECASE)
# Torque words a refusal so. It numbers its errors in another way, so only its message counts.
_TORQUE_REFUSAL = re.compile(r"qsub: (submit error \(|Error \(.*\) submitting job)")
_FIRST_VERSION_THAT_GROUPS = 18
_FULL_MESSAGE = re.compile(r"would exceed .*limit|maximum number of jobs", re.IGNORECASE)
_RESOURCE_MESSAGE = re.compile(r"would exceed .*limit on resource", re.IGNORECASE)
_STUCK_MESSAGE = re.compile(r"can never run|too many failed attempts", re.IGNORECASE)
_KILL_LINE = re.compile(r"PBS: job killed.*|JOB \S+ .*CANCELLED.*")
_CGROUP_LINE = re.compile(r"Cgroup mem\w* limit exceeded.*")
# A job's exit status, and the limit that it exceeded. Torque's numbers mean other things in PBS.
_LIMITS = {"-29": "walltime", "-27": "memory"}
_TORQUE_LIMITS = {"-11": "walltime", "-10": "memory"}
_ENDED_ELSEWHERE = ("91", "92", "93")  # the substates terminated, finished and failed


@dataclass(frozen=True)
class Reply:
    status: int
    stdout: str = ""
    stderr: str = ""

    @property
    def message(self) -> str:
        return " ".join(f"{self.stderr} {self.stdout}".split()) or f"status {self.status}"

    @property
    def server_down(self) -> bool:
        """Whether the server gave no proper answer. It may still have done what it was asked."""
        if self.status == 0 or self.host_refused:
            return False
        return self._has_status(*_OUTAGES) or _DOWN_MESSAGE.search(self.message) is not None

    @property
    def host_refused(self) -> bool:
        return _HOST_MESSAGE.search(self.message) is not None

    @property
    def queue_full(self) -> bool:
        full = self._has_status(_QUEUE_FULL, _OVER_RESOURCE_LIMIT)
        return full or _FULL_MESSAGE.search(self.message) is not None

    @property
    def over_resource_limit(self) -> bool:
        """PBS replies so both if the user's jobs add up to too much, and if this one alone is."""
        over = self._has_status(_OVER_RESOURCE_LIMIT)
        return over or _RESOURCE_MESSAGE.search(self.message) is not None

    @property
    def lists_all_jobs(self) -> bool:
        """Whether a job that this reply of `qstat` leaves out has really left the server."""
        return self.status in (0, IN_HISTORY, _UNKNOWN_JOB) and not _DOWN_MESSAGE.search(
            self.stderr
        )

    def _has_status(self, *statuses: int) -> bool:
        """Whether the status is one of these, with the meaning that it has in OpenPBS."""
        return self.status in statuses and not _TORQUE_REFUSAL.search(self.message)


def groups_jobs(version: Reply) -> bool:
    """Whether `qstat -E` asks for all jobs in one request, by the reply to `qstat --version`.

    Trying the flag would not show it: Torque's `-E` takes the next argument as its value, and
    Slurm's wrapper reads it as `-e`.
    """
    found = re.search(r"^pbs_version = \D*(\d+)", version.stdout, re.MULTILINE)
    return found is not None and int(found[1]) >= _FIRST_VERSION_THAT_GROUPS


def submitted_id(reply: Reply) -> str | None:
    """The job id that `qsub` printed, ignoring any notices that a site prints around it."""
    ids = re.findall(r"^\s*(\d+(?:\.[\w.@-]+)?)\s*$", reply.stdout, re.MULTILINE)
    return ids[-1] if ids and reply.status == 0 else None


def job_number(job_id: str) -> str:
    """A job id without the server's name, which `qsub` and `qstat` may spell differently."""
    return job_id.partition(".")[0]


def parse_qstat(text: str) -> dict[str, Attributes]:
    """The attributes of each job in the output of `qstat -f`, by job number.

    PBS continues a long value on lines that start with a tab, but Slurm's wrapper starts every
    line with one. A job's first attribute shows which of the two formats it is in.
    """
    jobs: dict[str, Attributes] = {}
    for record in re.split(r"^Job Id:\s*", text, flags=re.MULTILINE)[1:]:
        job_id, _, body = record.partition("\n")
        if not body.startswith("\t"):
            body = body.replace("\n\t", "")
        pairs = re.findall(r"^[ \t]+([\w.]+) = (.*)$", body, re.MULTILINE)
        jobs[job_number(job_id.strip())] = {name: value.strip() for name, value in pairs}
    return jobs


def has_ended(job: Attributes) -> bool:
    """Whether the job has ended, successfully or not. An unknown state counts as not ended."""
    if was_moved(job):
        return job.get("substate") in _ENDED_ELSEWHERE
    return job.get("job_state") in ("C", "F", "X")


def was_moved(job: Attributes) -> bool:
    """Whether the job went to another server, so that this one has it only in its history."""
    return job.get("job_state") == "M"


def why_stuck(job: Attributes) -> str | None:
    """The scheduler's comment, if it says that a waiting job will never start."""
    comment = job.get("comment", "")
    return (
        comment if job.get("job_state") in ("Q", "H") and _STUCK_MESSAGE.search(comment) else None
    )


def why_killed(job: Attributes, output: str) -> str | None:
    """Why PBS killed a job, from its last attributes or, without job history, from its output."""
    status = job.get("Exit_status", job.get("exit_status", ""))
    is_torque = "exit_status" in job or job.get("job_state") == "C"
    if limit := (_LIMITS | _TORQUE_LIMITS if is_torque else _LIMITS).get(status):
        asked = job.get(f"Resource_List.{'mem' if limit == 'memory' else limit}")
        return f"it exceeded its {limit}" + (f" of {asked}" if asked else "")
    if lines := _KILL_LINE.findall(output):
        return lines[-1].strip("* ")
    if status.lstrip("-").isdigit() and not 0 <= int(status) < 256:
        return f"its exit status is {status}"
    return None


def memory_warning(output: str) -> str | None:
    """The cgroup hook's line on a job that touched its memory limit, which need not have hurt."""
    lines = _CGROUP_LINE.findall(output)
    return lines[-1].strip().rstrip(".") if lines else None
