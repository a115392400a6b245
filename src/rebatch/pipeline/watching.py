"""Turn the controller's log into progress by model and stage, and end it with the table.

Snakemake finds a logger plugin only as a package of its own, and refuses a profile that names a
missing one. So this filters the handler that prints. Snakemake's log file still gets everything.
"""

from __future__ import annotations

import atexit
import logging
import os
import re
import threading
from pathlib import Path
from typing import Any

from rebatch.pipeline import changes, summary, tasks
from rebatch.pipeline.dry_run import DryRun
from rebatch.pipeline.handover import VERBOSE_VARIABLE, Handover
from rebatch.pipeline.nodes import Site
from rebatch.pipeline.preloading import logged_cause
from rebatch.pipeline.session import Run, exit_on_error
from rebatch.pipeline.tasks import ModelTask, Task
from rebatch.pipeline.waiting import Waits
from rebatch.report import live, outcome
from rebatch.report.wording import one_line
from rebatch.results import ModelResult, Summary

_NOTHING_TO_DO = "Nothing to be done"
_STOPPING = "Terminating processes"
_WORTH_SAYING = (
    "Creating conda environment",
    _STOPPING,
    "Trying to restart",
    "Will exit after",
    "This was a dry-run",
)
_SAID_BY_THE_TABLE = (
    "CalledProcessError",
    "Exiting because a job execution failed",
    "At least one job did not complete",
)
_SUBMITTED = re.compile(r"Job (\d+) (is PBS job [^,]+)")


class Watcher(logging.Filter):
    def __init__(self, run: Run, site: Site, workflow: Any) -> None:
        super().__init__()
        plan = run.plan
        self._plan, self._workflow = plan, workflow
        self._tasks: dict[str, Task] = {task.key: task for task in plan.tasks}
        self._before = changes.published_stamps(plan)
        self._handover = Handover.received()
        settings = workflow.output_settings
        self._verbose = bool(
            settings.verbose or settings.debug_dag or os.environ.get(VERBOSE_VARIABLE)
        )
        self._quiet = bool(settings.quiet)
        self._dry_run = DryRun(run, site, workflow) if settings.dryrun else None
        self._executing = self._listed = self._job_failed = False
        self._progress = live.Lines({})
        self._waits = Waits(lambda line: self._progress.say(one_line(line)))
        self._jobs: dict[int, tuple[Task, str]] = {}
        for handler in logging.getLogger("snakemake.logging").handlers:
            if handler.name == "DefaultStreamHandler":
                handler.filters.insert(0, self)  # ahead of the filter of --quiet

    def filter(self, record: logging.LogRecord) -> bool:
        """Show what the record means, and return whether Snakemake should print it as well."""
        event = getattr(getattr(record, "event", None), "name", "")
        self._executing |= event == "WORKFLOW_STARTED"
        message = str(record.msg)
        if not self._executing:  # `--list-rules`, `--lint` and the like answer through the log
            return self._verbose or not message.startswith("Assuming unrestricted")
        if message.startswith(_NOTHING_TO_DO):
            self._nothing_to_do(message)
            return False
        if message.startswith(_STOPPING) and self._handover:
            self._handover.stopping.touch()
        if event == "RUN_INFO":
            self._jobs_are_known()
        elif event == "JOB_INFO" and not self._dry_run:
            self._job_begins(vars(record))
        elif event == "JOB_FINISHED":
            self._job_ends(vars(record)["job_id"])
        elif event == "JOB_ERROR":
            self._job_fails(vars(record))
        elif record.levelno >= logging.WARNING:
            if not any(text in message for text in _SAID_BY_THE_TABLE):
                self._say(_without_frames(message))
        elif (submitted := _SUBMITTED.match(message)) and int(submitted[1]) in self._jobs:
            task, stage = self._jobs[int(submitted[1])]
            if not self._quiet:
                self._say(one_line(f"{task.label}: {stage} {submitted[2]}"))
        elif message.startswith(_WORTH_SAYING) and not self._quiet:
            self._say(message)
        return self._verbose

    def conclude(self, result: Summary) -> None:
        self._progress.close()
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):  # Snakemake would wait for it before it exits
                thread.cancel()
        if self._job_failed:
            for path in self._workflow.logger_manager.get_logfile():
                self._say(f"Snakemake's log: {path}")
        if self._handover:
            self._handover.conclude(result, self._plan.outdir / "summary.json")
        changed = changes.compare(self._before, changes.published_stamps(self._plan))
        outcome.show_outcome(result, self._plan.outdir, changed, changes.unlisted(self._plan))

    def _say(self, text: str) -> None:
        if not self._verbose:
            self._progress.say(text.rstrip())

    def _nothing_to_do(self, message: str) -> None:
        if self._dry_run:
            self._jobs_are_known()
        self._progress.say(message)
        # The user may have named a target other than the report.
        if not self._dry_run and any(job.name == "report" for job in self._workflow.dag.jobs):
            self.conclude(summary.gather(self._plan))

    def _jobs_are_known(self) -> None:
        if self._listed:
            return
        self._listed = True
        if self._dry_run:
            with exit_on_error():
                self._dry_run.show(self._handover)
            return
        due = {(job.wildcards.get("key"), job.name) for job in self._workflow.dag.needrun_jobs()}
        stages = {}
        for key, task in self._tasks.items():
            to_run = [
                stage
                for stage in task.stages
                if {(key, stage), (key, tasks.REUSING.get(stage))} & due
                # Snakemake learns late which rule does such a stage.
                or (isinstance(task, ModelTask) and not task.record(stage).exists())
            ]
            if to_run:
                stages[task.label] = to_run
        # Under a plain `snakemake` the jobs write to the terminal too, and would tear a board.
        may_redraw = bool(stages and self._handover) and not (self._verbose or self._quiet)
        self._progress = live.open_progress(stages, may_redraw)
        atexit.register(self._progress.close)

    def _job_begins(self, job: dict[str, Any]) -> None:
        if (task := self._tasks.get(job["wildcards"].get("key"))) is None:
            return
        rule, label = job["rule_name"], task.label
        stage = task.stage_of(rule)
        self._jobs[job["jobid"]] = task, rule
        line: str | None = f"{label}: {rule}" if self._handover else f"rule {rule} for {label}"
        is_brief = stage in ("publish", tasks.IDENTIFY) or not _has_passed_so_far(task)
        if self._quiet or self._verbose or (self._handover and is_brief):
            line = None
        self._progress.begin(label, stage, line)
        self._waits.begin(label, rule, task.log(stage, rule))

    def _job_ends(self, number: int) -> None:
        if number in self._jobs:
            task, rule = self._jobs.pop(number)
            stage = task.stage_of(rule)
            self._waits.end(task.log(stage, rule))
            self._progress.end(task.label, stage, _has_passed_so_far(task))

    def _job_fails(self, job: dict[str, Any]) -> None:
        logged = logged_cause(Path(job["log"][0]))
        cause = logged or job["rule_msg"] or "It was killed, or the run was stopped."
        line = f"{job['rule_name']} job failed: {' '.join(cause.split())}"
        if job["jobid"] in self._jobs:
            task, rule = self._jobs.pop(job["jobid"])
            self._waits.end(task.log(task.stage_of(rule), rule))
            self._progress.end(task.label, task.stage_of(rule), passed=False)
            self._say(one_line(f"{task.label}: the {line}"))
        elif summary.gather(self._plan).passed:  # otherwise the report's job is meant to fail
            self._say(one_line(f"The {line}"))
        else:
            return
        self._job_failed = True


def _without_frames(message: str) -> str:
    """Snakemake puts the name of its exception before a message, and lines of code after it."""
    message = re.sub(r"\AWorkflowError:\n", "error: ", message)
    return re.sub(r'\n  File ".*", line \d+, in .*', "", message)


def _has_passed_so_far(task: Task) -> bool:
    result: ModelResult | None = task.latest()[0] if isinstance(task, ModelTask) else None
    return result is None or result.status == "pass"
