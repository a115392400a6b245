"""Turn Snakemake's events into progress by model and stage, and end them with the table.

Our logger plugin hands them over. Snakemake's log file still gets everything.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from snakemake_interface_logger_plugins.common import LogEvent

from rebatch.files import stamps
from rebatch.pipeline import dry_run, summary, tasks
from rebatch.pipeline.handover import VERBOSE_VARIABLE, Handover
from rebatch.pipeline.preloading import NO_CAUSE, logged_cause
from rebatch.pipeline.session import Run
from rebatch.pipeline.tasks import ModelTask, Task
from rebatch.pipeline.waiting import Waits
from rebatch.report import live, outcome
from rebatch.report.wording import one_line
from rebatch.results import Summary
from snakemake_logger_plugin_rebatch import LogHandler


class Watcher:
    def __init__(self, run: Run) -> None:
        self._run, self._plan = run, run.plan
        self._tasks = {task.key: task for task in run.plan.tasks}
        self._before = self._published_stamps()
        self._handover = Handover.received()
        self._has_started = self._a_job_failed = False
        self._job_counts = ""  # Snakemake's table of them, which it leaves out if there are no jobs
        self._held: list[logging.LogRecord] = []  # shown at the end, if nothing else explains it
        self._progress = live.Lines({})
        self._waits = Waits(lambda line: self._progress.say(one_line(line)))
        self._jobs: dict[int, tuple[Task, str]] = {}  # that are running, with their rules
        self._foreseen: list[Any] = []  # the jobs of a dry run
        self._result: Summary | None = None
        self._logs: Sequence[str] = ()
        self._handler = LogHandler.current
        if self._handler:
            settings = self._handler.common_settings
            self._is_dry, self._is_quiet = settings.dryrun, bool(settings.quiet)
            self._is_verbose = settings.verbose or VERBOSE_VARIABLE in os.environ
            self._handler.listener = self

    def hear(self, record: logging.LogRecord) -> bool:
        event, fields = getattr(record, "event", None), vars(record)
        if event == LogEvent.WORKFLOW_STARTED:
            self._has_started, self._held = True, []
        elif not self._has_started:  # `--list-rules`, `--lint` and the like answer through the log
            self._held.append(record)
        elif event == LogEvent.RUN_INFO:
            self._jobs_are_known(record.getMessage())
        elif event == LogEvent.JOB_INFO:
            self._job_begins(fields)
        elif event == LogEvent.JOB_FINISHED:
            self._job_ends(fields["job_id"])
        elif event == LogEvent.JOB_ERROR:
            self._job_fails(fields)
        elif record.levelno >= logging.ERROR:
            self._held.append(record)
        elif record.levelno >= logging.WARNING:
            self._say(record.getMessage())
        elif "pbs_job" in fields and fields["jobid"] in self._jobs and not self._is_quiet:
            task, rule = self._jobs[fields["jobid"]]
            self._say(one_line(f"{task.label}: {rule} is PBS job {fields['pbs_job']}"))
        return bool(self._is_verbose)

    def conclude(self, result: Summary, logs: Sequence[str] = ()) -> None:
        """The table waits for the events that are still on their way."""
        self._result, self._logs = result, logs
        if self._handler is None:
            self._show_table(result)

    def close(self) -> None:
        self._progress.close()
        if self._a_job_failed:
            self._say(f"Snakemake's log: {', '.join(self._logs)}")
        elif self._result is None:
            for record in self._held:
                prefix = "error: " if record.levelno >= logging.ERROR else ""
                self._say(prefix + record.getMessage())
        if self._has_started and not self._held:
            if self._is_dry and self._job_counts and not self._foreseen:  # as under `--quiet`
                self._say(self._job_counts)
            elif self._is_dry:
                dry_run.show(self._run, self._foreseen, self._handover)
            if not self._job_counts:
                self._progress.say("Nothing to be done.")
                # The user may have named a target other than the report.
                if not self._is_dry and Path(self._run.marker).exists():
                    self._result = summary.gather(self._plan)
        if self._result:
            self._show_table(self._result)

    def _show_table(self, result: Summary) -> None:
        if self._handover:
            self._handover.conclude(result, self._plan.outdir / "summary.json")
        changes = dict.fromkeys(self._before, "withdrawn")
        for label, stamp in self._published_stamps().items():
            if label not in self._before:
                changes[label] = "new"
            else:
                changes[label] = "unchanged" if stamp == self._before[label] else "updated"
        outcome.show_outcome(result, self._plan.outdir, changes, self._plan.unlisted)

    def _published_stamps(self) -> dict[str, str]:
        published = (task for task in self._plan.models if task.published.exists())
        return {task.label: stamps.stamp(task.published) for task in published}

    def _say(self, text: str) -> None:
        if not self._is_verbose:
            self._progress.say(text.rstrip())

    def _jobs_are_known(self, counts: str) -> None:
        if not (self._job_counts or self._is_dry):
            due = {
                task.label: [redo.stage for redo in redone]
                for task in self._plan.models
                if (redone := self._plan.outlook(task).redo)
            }
            # Under a plain `snakemake` the jobs write to the terminal too, and would tear a board.
            may_redraw = bool(self._handover) and not (self._is_verbose or self._is_quiet)
            self._progress = live.open_progress(due, may_redraw)
        self._job_counts = counts

    def _job_begins(self, job: dict[str, Any]) -> None:
        key, rule = job["wildcards"].get("key"), job["rule_name"]
        if self._is_dry:
            asked = {"threads": job["threads"], "resources": job["resources"]}
            self._foreseen.append(SimpleNamespace(key=key, name=rule, **asked))
        elif task := self._tasks.get(key):
            self._jobs[job["jobid"]], stage = (task, rule), task.stage_of(rule)
            line = f"{task.label}: {rule}" if self._handover else f"rule {rule} for {task.label}"
            is_brief = stage in ("publish", tasks.IDENTIFY) or not _has_passed_so_far(task)
            is_silent = self._is_quiet or self._is_verbose or (self._handover and is_brief)
            self._progress.begin(task.label, stage, None if is_silent else line)
            self._waits.begin(task.label, rule, task.log(stage, rule))

    def _job_ends(self, number: int, has_failed: bool = False) -> None:
        if number in self._jobs:
            task, rule = self._jobs.pop(number)
            stage = task.stage_of(rule)
            self._waits.end(task.log(stage, rule))
            self._progress.end(task.label, stage, not has_failed and _has_passed_so_far(task))

    def _job_fails(self, job: dict[str, Any]) -> None:
        logged = logged_cause(Path(job["log"][0]))
        cause = logged or job["rule_msg"] or NO_CAUSE
        line = f"{job['rule_name']} job failed: {' '.join(cause.split())}"
        if job["jobid"] in self._jobs:
            self._say(one_line(f"{self._jobs[job['jobid']][0].label}: the {line}"))
            self._job_ends(job["jobid"], has_failed=True)
        elif summary.gather(self._plan).passed:  # otherwise the report's job is meant to fail
            self._say(one_line(f"The {line}"))
        else:
            return
        self._a_job_failed = True


def _has_passed_so_far(task: Task) -> bool:
    return not isinstance(task, ModelTask) or task.latest()[0].status == "pass"
