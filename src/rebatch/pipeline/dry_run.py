"""What a dry run prints: each model, the stages that would run and why, and their requests."""

from __future__ import annotations

import collections
import contextlib
import io
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rebatch.errors import ModelError
from rebatch.pipeline import changes, tasks
from rebatch.pipeline.plan import Plan
from rebatch.pipeline.tasks import ModelTask, Task
from rebatch.report.outcome import label
from rebatch.report.terminal import say
from rebatch.report.wording import one_line

_ON_SUBMIT_HOST = ("fetch", "publish")


class DryRun:
    def __init__(self, plan: Plan, workflow: Any) -> None:
        """Call this while the Snakefile is read, before Snakemake has worked out any job."""
        self._plan, self._workflow = plan, workflow
        self._executor: Any = None  # the plugin of a cluster
        self._site: Any = None
        if (options := _command_line()) is None:
            return
        from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

        plugin = ExecutorPluginRegistry().get_plugin(options.executor or "local")
        if not plugin.common_settings.local_exec:
            self._executor, self._site = plugin.name, plugin.get_settings(options)
            if options.cores is None:  # only a dry run takes that for 1, and caps every job at it
                workflow.register_resource("_cores", sys.maxsize)

    def show(self) -> None:
        jobs: dict[str | None, dict[str, Any]] = collections.defaultdict(dict)
        for job in self._workflow.dag.needrun_jobs():
            jobs[job.wildcards.get("key")][job.name] = job
        for task in (*self._plan.models, *self._plan.in_turn):
            for line in self._describe(task, jobs[task.key]):
                say(one_line(line))
        for found in self._plan.missing:
            say(one_line(f"{label(found.checkpoint, found.name)}: {found.problem}"))
        for name, path in changes.unlisted(self._plan).items():
            say(one_line(f"{name} is no longer listed, and stays published: {path}"))
        if self._plan.config.open_models:
            self._open_models()

    def _describe(self, task: Task, jobs: dict[str, Any]) -> Iterator[str]:
        reasons: dict[str, str | None] = {tasks.IN_TURN: "these models were not timed together yet"}
        if isinstance(task, ModelTask):
            yield f"{changes.label_of(task)} from {', '.join(p.location for p in task.found.parts)}"
            reasons = {redo.stage: redo.reason for redo in self._plan.outlook(task).redo}
            if (result := task.latest()[0]).status != "pass":
                yield f"  The last verdict stands. {result.status}: {result.cause}"
        else:
            yield changes.label_of(task)
        if not jobs:
            yield "  Up to date."
        # Snakemake has reasons of its own, such as --forceall.
        otherwise = "because Snakemake asks for it"
        for stage in (stage for stage in task.stages if stage in jobs):
            reason = reasons.get(stage)
            yield f"  {stage:<10} {f'because {reason}' if reason else otherwise}"
            otherwise = f"after {stage}"
            if self._executor and stage not in _ON_SUBMIT_HOST:
                yield f"  {'':<10} {self._request(jobs[stage])}"

    def _request(self, job: Any) -> str:
        if self._executor != "pbs":
            memory, minutes = (job.resources.get(name) for name in ("mem_mb", "runtime"))
            return f"asks {self._executor} for {job.threads} CPUs, {memory} MB and {minutes} min"
        from snakemake_executor_plugin_pbs import jobs, request

        name = request.job_name(job.name, "XXXXXXXX")  # a submission draws these digits
        return shlex.join(request.qsub_arguments(self._site, jobs.request_of(job), name))

    def _open_models(self) -> None:
        from rebatch.files.load import load  # imports onnx, which planning otherwise does not

        parts = [part for task in self._plan.models for part in task.found.parts]
        paths = dict.fromkeys(Path(part.location) for part in parts if part.kind == "file")
        problems = [found.problem or "" for found in self._plan.missing]
        for path in paths:
            try:
                load(path)
            except ModelError as error:
                problems.append(str(error))
        if problems:
            raise ModelError("\n  ".join(["Not every model opens.", *map(one_line, problems)]))
        others = sum(part.kind != "file" for part in parts)
        unopened = f" {others} more exist only once a job has fetched or built them."
        say(f"Every ONNX file opens ({len(paths)}).{unopened if others else ''}")


def _command_line() -> Any:
    """Snakemake's options with its profiles applied, or None if a program called its API.

    Snakemake keeps the executor's settings from a dry run, so they are parsed once more.
    """
    if "snakemake" not in Path(sys.argv[0]).parts[-2:]:
        return None
    from snakemake.cli import parse_args

    with contextlib.redirect_stderr(io.StringIO()):  # it names the profiles again
        return parse_args(sys.argv[1:])[1]
