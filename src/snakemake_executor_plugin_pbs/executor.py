"""Submit, poll and cancel.

Snakemake's polling thread does all the talking to the server, so a full queue holds up no local
job, and the main thread knows every id once that thread has stopped.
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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from snakemake_executor_plugin_pbs import commands, jobs, replies, request, tickets
from snakemake_executor_plugin_pbs.settings import ExecutorSettings
from snakemake_executor_plugin_pbs.tickets import Ticket

_LONGEST_PAUSE = 16  # polls


@dataclass
class _Backoff:
    polls: int = 0
    until: float = 0.0

    def lengthen(self, poll_seconds: float) -> float:
        self.polls = min(2 * self.polls or 1, _LONGEST_PAUSE)
        self.until = time.monotonic() + self.polls * poll_seconds
        return self.polls * poll_seconds


@dataclass(eq=False)
class _Entry:
    info: SubmittedJobInfo
    request: request.Request
    command: str
    ticket: Ticket
    seen: replies.Attributes = field(default_factory=dict)
    gone_since: float | None = None


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __init__(self, workflow: Any, logger: Any) -> None:
        # The base class starts the polling thread, which needs all of this.
        self._site: ExecutorSettings = workflow.executor_settings
        self._check(workflow)
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._folder = Path(".snakemake/pbs", secrets.token_hex(4)).absolute()
        self._held = contextlib.ExitStack()
        self._entries: list[_Entry] = []  # Snakemake's own list lacks the jobs being polled
        self._adoptable: dict[str, Ticket] | None = None
        self._unwanted: list[Ticket] = []
        self._causes: dict[str, str] = {}
        self._queues: dict[str | None, _Backoff] = defaultdict(_Backoff)
        self._polling = _Backoff()
        self._ask_history = False
        self._wake = threading.Event()
        self._stopping = False
        super().__init__(workflow, logger)

    def _check(self, workflow: Any) -> None:
        if missing := [name for name in ("qsub", "qstat", "qdel") if not shutil.which(name)]:
            raise WorkflowError(f"{missing[0]} is not on PATH. Run this on a PBS submit host.")
        if min(self._site.poll_seconds, self._site.timeout_seconds) <= 0:
            raise WorkflowError("pbs-poll-seconds and pbs-timeout-seconds must be above 0.")
        if workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("The PBS executor has to watch its jobs. Drop --immediate-submit.")
        request.qsub_arguments(self._site, request.Request(), "check")

    def get_python_executable(self) -> str:
        return shlex.quote(super().get_python_executable())

    def run_job(self, job: Any) -> None:
        if self._adoptable is None:  # not earlier, as `onstart` may still turn this run away
            self._adoptable = self._recover()
        work = jobs.work_of(job)
        if ticket := self._adoptable.pop(work, None):
            self.logger.info(f"Job {job.jobid} is PBS job {ticket.job_id} of an earlier run.")
        else:
            ticket = self._new_ticket(job, work)
            for log in job.log:  # an earlier attempt's cause would pass for this one's
                Path(log).unlink(missing_ok=True)
        with jobs.shell_quoting():
            command = self.format_job_exec(job)
        info = SubmittedJobInfo(job, external_jobid=ticket.job_id)
        self.report_job_submission(info)
        self._entries.append(_Entry(info, jobs.request_of(job), command, ticket))
        self._wake.set()

    def _new_ticket(self, job: Any, work: str) -> Ticket:
        name = request.job_name(job.name, secrets.token_hex(4))
        return Ticket(self._folder / name, work, [str(path) for path in job.output])

    def _recover(self) -> dict[str, Ticket]:
        """Sort the jobs of killed controllers into those to adopt, to forget and to delete."""
        self._folder.mkdir(parents=True)
        tickets.claim(self._folder, self._held)
        left = list(tickets.abandoned(self._folder.parent, self._held))
        wanted = {jobs.work_of(job) for job in self.dag.needrun_jobs()} if left else set()
        adoptable: dict[str, Ticket] = {}
        for ticket in left:
            status, done = ticket.exit_status(), ticket.has_outputs()
            sound = ticket.job_id and not ticket.file("void").exists()
            if sound and ticket.work in wanted and (status is None or (status == 0 and done)):
                wanted.remove(ticket.work)
                adoptable[ticket.work] = ticket
            elif status is not None or (done and ticket.work not in wanted):
                ticket.close()  # a job that is deleted in its last moments removes its outputs
            else:
                self._unwanted.append(ticket)
        return adoptable

    async def check_active_jobs(
        self, active_jobs: list[SubmittedJobInfo]
    ) -> AsyncIterator[SubmittedJobInfo]:
        self._wake.clear()
        if self._entries and time.monotonic() >= self._polling.until:
            self._poll()
            self._delete_unwanted()
        for entry in list(self._entries):
            if entry.ticket.job_id is None and not self._stopping:
                self._submit(entry)
        live = {id(entry.info) for entry in list(self._entries)}
        for info in active_jobs:
            if id(info) in live:
                yield info

    async def sleep(self) -> None:
        due = self._polling.until - time.monotonic()
        if not self._stopping:
            self._wake.wait(due if 0 < due < self._site.poll_seconds else self._site.poll_seconds)

    def _run(self, *arguments: str) -> replies.Reply:
        return commands.run(arguments, self._site.timeout_seconds, self._folder)

    def _submit(self, entry: _Entry) -> None:
        ticket, job = entry.ticket, entry.info.job
        queue = request.queue(self._site, entry.request)
        if time.monotonic() < self._queues[queue].until:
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
            del self._queues[queue]
            self.logger.info(f"Job {job.jobid} is PBS job {job_id}, output {ticket.file('out')}")
            return
        if reply.status == 0 or reply.server_down:  # the server may have taken the job after all
            ticket.void()
            ticket.close()
            entry.ticket = self._new_ticket(job, ticket.work)
        if reply.server_down or reply.queue_full:
            pause = self._queues[queue].lengthen(self._site.poll_seconds)
            self.logger.warning(f"qsub will be tried again in {pause:g} s: {reply.words}")
            # To the back, since a limit that stops this job may let a smaller one through.
            self._entries.remove(entry)
            self._entries.append(entry)
        else:
            self._fail(entry, f"PBS refused the job: {reply.words}", retry=False)

    def _write_script(self, entry: _Entry) -> None:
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
            marker=entry.ticket.file("exit"),
            void=entry.ticket.file("void"),
        )
        entry.ticket.file("sh").touch(0o700)  # the variables of --envvars can be secrets
        entry.ticket.file("sh").write_bytes(os.fsencode(script))

    def _poll(self) -> None:
        submitted = {e.ticket.job_id: e for e in list(self._entries) if e.ticket.job_id}
        self._polling.until = time.monotonic() + self._site.poll_seconds
        if not submitted:
            return
        reply = self._run("qstat", *["-x"] * self._ask_history, "-f", *submitted)
        if reply.lists_all_jobs:
            self._polling = _Backoff(until=time.monotonic() + self._site.poll_seconds)
        else:
            pause = self._polling.lengthen(self._site.poll_seconds)
            self.logger.warning(f"qstat will be tried again in {pause:g} s: {reply.words}")
        listed = replies.parse_qstat(reply.stdout)
        # -x is safe only once the server has said that it keeps history. It has the kill's reason.
        history_next = reply.status == replies.IN_HISTORY and not self._ask_history
        self._ask_history = False
        for job_id, entry in submitted.items():
            attributes = listed.get(replies.number(job_id))
            entry.seen = attributes or entry.seen
            if entry.ticket.exit_status() == 0:
                self._forget(entry)
                self.report_job_success(entry.info)
            elif attributes is not None and not replies.has_ended(attributes):
                entry.gone_since = None
                if comment := replies.why_stuck(attributes):
                    self._fail(entry, f"PBS will not run the job: {comment}", False, delete=True)
            elif reply.lists_all_jobs:
                entry.gone_since = entry.gone_since or time.monotonic()
                if history_next and not replies.has_ended(entry.seen):
                    self._ask_history = True
                else:
                    self._judge(entry, time.monotonic() - entry.gone_since)

    def _judge(self, entry: _Entry, seconds_gone: float) -> None:
        """A job has left the server without a sign of success."""
        ticket = entry.ticket
        status, name = ticket.exit_status(), f"PBS job {ticket.job_id}"
        output = f"Its output is in {ticket.file('out')}."
        if status == 0:
            return  # the marker has just come, and the next poll reports it
        if reason := replies.why_killed(entry.seen, ticket.read("out")):
            self._fail(entry, f"{name} was killed: {reason}.")
        elif status is not None and status > 128:
            self._fail(entry, f"{name} was killed by signal {status - 128}. {output}")
        elif status is not None:
            explained = jobs.names_its_cause(entry.info.job)
            self._fail(entry, f"{name} exited with status {status}. {output}", log=not explained)
        elif seconds_gone >= self.workflow.execution_settings.latency_wait:
            ticket.void()
            self._fail(
                entry,
                f"{name} vanished with no exit status: it was deleted, was killed at its walltime "
                f"or memory limit, or its node failed. {output}",
            )

    def _forget(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        entry.ticket.close()
        self._queues.clear()  # a full queue may have room now

    def _fail(
        self, entry: _Entry, cause: str, retry: bool = True, log: bool = True, delete: bool = False
    ) -> None:
        job: Any = entry.info.job
        if not retry:
            job.attempt = job.restart_times + 1  # Snakemake has no other way to decline a retry
            if earlier := self._causes.get(entry.ticket.work):
                cause = f"{cause.rstrip('.')}. This was a retry, after: {earlier}"
        self._causes[entry.ticket.work] = cause
        if log:
            jobs.write_cause(job, cause)
        if delete:
            self._entries.remove(entry)
            self._unwanted.append(entry.ticket)
        else:
            self._forget(entry)
        self.report_job_error(entry.info, msg=f"{cause}\n")

    def _delete_unwanted(self) -> None:
        unwanted = list(self._unwanted)
        for ticket in unwanted:
            ticket.void()
        ids = [ticket.job_id for ticket in unwanted if ticket.job_id]
        if ids and (reply := self._run("qdel", *ids)).server_down:
            self.logger.warning(f"Could not delete PBS jobs {' '.join(ids)}: {reply.words}")
            return  # their tickets stay, for the next poll or the next run
        for ticket in unwanted:
            ticket.close()
            self._unwanted.remove(ticket)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """`shutdown` follows and does this, since it also runs after the polling thread failed."""

    def shutdown(self) -> None:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                # A second Ctrl-C would leave jobs behind. Each command has its timeout.
                handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
                stack.callback(signal.signal, signal.SIGINT, handler)
            stack.enter_context(self._held)
            self._stopping = True
            self._wake.set()
            super().shutdown()
            for entry in self._entries:
                jobs.write_cause(entry.info.job, "the run was stopped")
                self._unwanted.append(entry.ticket)
            self._unwanted += (self._adoptable or {}).values()
            self._entries, self._adoptable = [], {}
            self._delete_unwanted()
