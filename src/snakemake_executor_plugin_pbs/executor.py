"""Submit Snakemake's jobs to PBS, poll their states, and cancel them.

Jobs are submitted and polled only in Snakemake's polling thread. A full queue therefore delays no
local job, and the main thread knows every job id once that thread has stopped. "Controller" means
the Snakemake process on the submit host.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shlex
import shutil
import signal
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from snakemake_executor_plugin_pbs import commands, jobs, replies, request, tickets
from snakemake_executor_plugin_pbs.settings import ExecutorSettings
from snakemake_executor_plugin_pbs.tickets import Ticket

_MAX_BACKOFF_POLLS = 16
# A resource limit that refuses a job this often, while this run has none in PBS, is taken as final.
_MAX_LONE_REFUSALS = 6


@dataclass
class _Backoff:
    """A pause that doubles after each failure, counted in poll intervals."""

    polls: int = 0
    until: float = 0.0

    def lengthen(self, poll_seconds: float) -> float:
        self.polls = min(2 * self.polls or 1, _MAX_BACKOFF_POLLS)
        self.until = time.monotonic() + self.polls * poll_seconds
        return self.polls * poll_seconds


@dataclass(eq=False)
class _TrackedJob:
    info: SubmittedJobInfo
    request: request.Request
    command: str
    ticket: Ticket
    last_attributes: replies.Attributes = field(default_factory=dict)
    gone_since: float | None = None  # when qstat first showed it as ended, or left it out
    lone_refusals: int = 0


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __init__(self, workflow: Any, logger: Any) -> None:
        # The base class starts the polling thread, so every attribute is set before that.
        self._site: ExecutorSettings = workflow.executor_settings
        self._check_setup(workflow)
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._folder = Path(".snakemake/pbs", secrets.token_hex(4)).absolute()
        self._locks = contextlib.ExitStack()
        self._entries: list[_TrackedJob] = []  # Snakemake's own list lacks the jobs being polled
        # Jobs that a killed controller submitted and that this run needs too, by fingerprint.
        self._adoptable: dict[str, Ticket] | None = None
        self._to_delete: list[Ticket] = []
        self._causes: dict[str, str] = {}
        self._queue_backoffs: dict[str | None, _Backoff] = defaultdict(_Backoff)
        self._poll_backoff = _Backoff()
        self._ask_history = False
        self._wake_poller = threading.Event()
        self._stopping = False
        super().__init__(workflow, logger)

    def _check_setup(self, workflow: Any) -> None:
        if missing := [name for name in ("qsub", "qstat", "qdel") if not shutil.which(name)]:
            raise WorkflowError(f"{missing[0]} is not on PATH. Run this on a PBS submit host.")
        if min(self._site.poll_seconds, self._site.timeout_seconds) <= 0:
            raise WorkflowError("pbs-poll-seconds and pbs-timeout-seconds must be above 0.")
        if workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("The PBS executor has to poll its jobs. Remove --immediate-submit.")
        request.qsub_arguments(self._site, request.Request(), "check")

    def get_python_executable(self) -> str:
        return shlex.quote(super().get_python_executable())

    def run_job(self, job: Any) -> None:
        # Recovery waits for the first job, since `onstart` may still refuse to start this run.
        if self._adoptable is None:
            self._adoptable = self._recover()
        fingerprint = jobs.fingerprint(job)
        if ticket := self._adoptable.pop(fingerprint, None):
            self._log_id(job, ticket, " of an earlier run.")
        else:
            ticket = self._new_ticket(job, fingerprint)
            for log in job.log:  # an earlier attempt's cause could be mistaken for this one's
                Path(log).unlink(missing_ok=True)
        with jobs.shell_quoting():
            command = self.format_job_exec(job)
        info = SubmittedJobInfo(job, external_jobid=ticket.job_id)
        self.report_job_submission(info)
        self._entries.append(_TrackedJob(info, jobs.request_of(job), command, ticket))
        self._wake_poller.set()

    def _log_id(self, job: Any, ticket: Ticket, rest: str) -> None:
        """The fields are for logger plugins."""
        fields = {"jobid": job.jobid, "pbs_job": ticket.job_id}
        self.logger.info(f"Job {job.jobid} is PBS job {ticket.job_id}{rest}", extra=fields)

    def _new_ticket(self, job: Any, fingerprint: str) -> Ticket:
        name = request.job_name(job.name, secrets.token_hex(4))
        return Ticket(self._folder / name, fingerprint, [str(path) for path in job.output])

    def _recover(self) -> dict[str, Ticket]:
        """Return the jobs of killed controllers that this run can adopt, by fingerprint.

        Of the others, finished ones are forgotten and the rest are marked for deletion.
        """
        self._folder.mkdir(parents=True)
        tickets.claim(self._folder, self._locks)
        abandoned = list(tickets.abandoned(self._folder.parent, self._locks))
        wanted = {jobs.fingerprint(job) for job in self.dag.needrun_jobs()} if abandoned else set()
        adoptable: dict[str, Ticket] = {}
        for ticket in abandoned:
            status, done = ticket.exit_status(), ticket.has_outputs()
            submitted = ticket.job_id and not ticket.file("void").exists()
            if (
                submitted
                and ticket.fingerprint in wanted
                and (status is None or (status == 0 and done))
            ):
                wanted.remove(ticket.fingerprint)
                adoptable[ticket.fingerprint] = ticket
            elif status is not None or (done and ticket.fingerprint not in wanted):
                # No qdel here: a job that is deleted just before it ends removes its outputs.
                ticket.close()
            else:
                self._to_delete.append(ticket)
        return adoptable

    async def check_active_jobs(
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        self._wake_poller.clear()
        if self._entries and time.monotonic() >= self._poll_backoff.until:
            self._poll()
            self._delete_marked_jobs()
        for entry in list(self._entries):
            if entry.ticket.job_id is None and not self._stopping:
                self._submit(entry)
        live = {id(entry.info) for entry in list(self._entries)}
        for info in active_jobs:
            if id(info) in live:
                yield info

    async def sleep(self) -> None:
        due = self._poll_backoff.until - time.monotonic()
        if not self._stopping:
            self._wake_poller.wait(
                due if 0 < due < self._site.poll_seconds else self._site.poll_seconds
            )

    def _run(self, *arguments: str) -> replies.Reply:
        return commands.run(arguments, self._site.timeout_seconds, self._folder)

    def _submit(self, entry: _TrackedJob) -> None:
        ticket, job = entry.ticket, entry.info.job
        queue = request.queue(self._site, entry.request)
        if time.monotonic() < self._queue_backoffs[queue].until:
            return
        try:
            arguments = request.qsub_arguments(self._site, entry.request, ticket.stem.name)
        except WorkflowError as error:
            self._fail(entry, str(error), retry=False)
            return
        self._write_script(entry)
        ticket.save()
        reply = self._run(*arguments)
        if job_id := replies.submitted_id(reply):
            ticket.job_id = entry.info.external_jobid = job_id
            ticket.save()
            del self._queue_backoffs[queue]
            self._log_id(job, ticket, f", output {ticket.file('out')}")
            return
        if reply.status == 0 or reply.server_down:  # the server may have taken the job after all
            ticket.cancel()
            ticket.close()
            entry.ticket = self._new_ticket(job, ticket.fingerprint)
        if reply.over_resource_limit:
            is_alone = not any(other.ticket.job_id for other in list(self._entries))
            entry.lone_refusals = entry.lone_refusals + 1 if is_alone else 0
        if entry.lone_refusals >= _MAX_LONE_REFUSALS:
            cause = (
                f"PBS refused the job, though this run has no other there: {reply.message}. Ask "
                "for less, or run again when your other jobs have ended."
            )
            self._fail(entry, cause, retry=False)
        elif reply.server_down or reply.queue_full:
            pause = self._queue_backoffs[queue].lengthen(self._site.poll_seconds)
            self.logger.warning(f"qsub will be tried again in {pause:g} s: {reply.message}")
            # Try the other jobs first, since the limit may still allow a smaller one.
            self._entries.remove(entry)
            self._entries.append(entry)
        else:
            self._fail(entry, f"PBS refused the job: {reply.message}", retry=False)

    def _write_script(self, entry: _TrackedJob) -> None:
        # The job has to import what the controller imported.
        environment = {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
        prologue = list(self._site.prologue)
        if conda := self.workflow.conda_base_path:  # the job's Snakemake looks for it on PATH
            prologue.append(f'export PATH="$PATH":{shlex.quote(f"{conda}/bin")}')
        script = request.job_script(
            entry.command,
            workdir=Path(self.workflow.workdir_init),
            umask=self._umask,
            environment=environment | self.envvars(),
            prologue=prologue,
            exit_file=entry.ticket.file("exit"),
            cancel_file=entry.ticket.file("void"),
        )
        entry.ticket.file("sh").touch(0o700)  # the variables of --envvars can be secrets
        entry.ticket.file("sh").write_bytes(os.fsencode(script))

    @cached_property
    def _groups_jobs(self) -> bool:
        return replies.groups_jobs(self._run("qstat", "--version"))

    def _qstat(self, entries: dict[str, _TrackedJob]) -> replies.Reply:
        """Without `-E`, PBS opens a connection for each job.

        With it, PBS leaves out a job without saying whether it is in the history, and does not
        look for one on another server. So such a job is asked for again, unless it has succeeded.
        """
        flags = ["-x", "-f"] if self._ask_history else ["-f"]
        if not self._groups_jobs:
            return self._run("qstat", *flags, *entries)
        grouped = self._run("qstat", "-E", *flags, *entries)
        listed = replies.parse_qstat(grouped.stdout)
        missing = [
            job_id
            for job_id, entry in entries.items()
            if replies.job_number(job_id) not in listed and entry.ticket.exit_status() != 0
        ]
        if grouped.server_down or not missing:
            return grouped
        again = self._run("qstat", *flags, *missing)
        return replace(again, stdout=f"{grouped.stdout}\n{again.stdout}")

    def _poll(self) -> None:
        submitted = {e.ticket.job_id: e for e in list(self._entries) if e.ticket.job_id}
        self._poll_backoff.until = time.monotonic() + self._site.poll_seconds
        if not submitted:
            return
        reply = self._qstat(submitted)
        if reply.lists_all_jobs:
            self._poll_backoff = _Backoff(until=time.monotonic() + self._site.poll_seconds)
        else:
            pause = self._poll_backoff.lengthen(self._site.poll_seconds)
            self.logger.warning(f"qstat will be tried again in {pause:g} s: {reply.message}")
        listed = replies.parse_qstat(reply.stdout)
        # `qstat -x` tells why a job was killed, but fails unless the server keeps job history.
        # So it is used only after the server has answered that a job is in its history.
        asked_history, self._ask_history = self._ask_history, False
        for job_id, entry in submitted.items():
            attributes = listed.get(replies.job_number(job_id))
            entry.last_attributes = attributes or entry.last_attributes
            if entry.ticket.exit_status() == 0:
                self._forget(entry)
                self.report_job_success(entry.info)
            elif attributes is not None and not replies.has_ended(attributes):
                entry.gone_since = None
                if comment := replies.why_stuck(attributes):
                    cause = f"PBS will not run the job: {comment}"
                    self._fail(entry, cause, retry=False, delete=True)
            elif reply.lists_all_jobs:
                entry.gone_since = entry.gone_since or time.monotonic()
                last = entry.last_attributes
                in_history = reply.status == replies.IN_HISTORY or replies.was_moved(last)
                if in_history and not asked_history and not replies.has_ended(last):
                    self._ask_history = True
                else:
                    self._handle_ended_job(entry, time.monotonic() - entry.gone_since)

    def _handle_ended_job(self, entry: _TrackedJob, seconds_gone: float) -> None:
        """Fail a job that ended without reporting success, once the cause is known."""
        ticket = entry.ticket
        status, name = ticket.exit_status(), f"PBS job {ticket.job_id}"
        output = f"Its output is in {ticket.file('out')}."
        if warning := replies.memory_warning(ticket.read("out")):
            output = f"It reached its memory limit, which may be why ({warning}). {output}"
        if status == 0:
            return  # the exit status file has just appeared, and the next poll reports success
        if reason := replies.why_killed(entry.last_attributes, ticket.read("out")):
            self._fail(entry, f"{name} was killed: {reason}.")
        elif status is not None and status > 128:
            self._fail(entry, f"{name} was killed by signal {status - 128}. {output}")
        elif status is not None:
            explained = jobs.log_has_cause(entry.info.job)
            self._fail(entry, f"{name} exited with status {status}. {output}", log=not explained)
        elif seconds_gone >= self.workflow.execution_settings.latency_wait:
            ticket.cancel()
            self._fail(
                entry,
                f"{name} vanished with no exit status: it was deleted, was killed at its walltime "
                f"or memory limit, or its node failed. {output}",
            )

    def _forget(self, entry: _TrackedJob) -> None:
        self._entries.remove(entry)
        entry.ticket.close()
        self._queue_backoffs.clear()  # a full queue may have room now

    def _fail(
        self,
        entry: _TrackedJob,
        cause: str,
        retry: bool = True,
        log: bool = True,
        delete: bool = False,
    ) -> None:
        job: Any = entry.info.job
        if not retry:
            job.attempt = job.restart_times + 1  # Snakemake has no other way to prevent a retry
            if earlier := self._causes.get(entry.ticket.fingerprint):
                cause = f"{cause.rstrip('.')}. This was a retry, after: {earlier}"
        self._causes[entry.ticket.fingerprint] = cause
        if log:
            jobs.write_cause(job, cause)
        if delete:
            self._entries.remove(entry)
            self._to_delete.append(entry.ticket)
        else:
            self._forget(entry)
        self.report_job_error(entry.info, msg=f"{cause}\n")

    def _delete_marked_jobs(self) -> None:
        marked = list(self._to_delete)
        for ticket in marked:
            ticket.cancel()
        ids = [ticket.job_id for ticket in marked if ticket.job_id]
        if ids and ((reply := self._run("qdel", *ids)).server_down or reply.host_refused):
            self.logger.warning(f"Could not delete PBS jobs {' '.join(ids)}: {reply.message}")
            return  # their tickets stay, for the next poll or the next run
        for ticket in marked:
            ticket.close()
            self._to_delete.remove(ticket)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """Do nothing: `shutdown` deletes the jobs, as it runs even if the polling thread failed."""

    def shutdown(self) -> None:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                # A second Ctrl-C would leave jobs behind. The commands' timeouts prevent a hang.
                handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
                stack.callback(signal.signal, signal.SIGINT, handler)
            stack.enter_context(self._locks)
            self._stopping = True
            self._wake_poller.set()
            super().shutdown()
            for entry in self._entries:
                jobs.write_cause(entry.info.job, "the run was stopped")
                self._to_delete.append(entry.ticket)
            self._to_delete += (self._adoptable or {}).values()
            self._entries, self._adoptable = [], {}
            self._delete_marked_jobs()
