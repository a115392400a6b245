"""The Snakefile's view of a run: paths for its rules, and what happens at its start and end."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import rebatch
from rebatch.errors import RebatchError, UsageError
from rebatch.files.stamps import short_hash
from rebatch.pipeline import preloading, resources, tasks
from rebatch.pipeline.config import Config
from rebatch.pipeline.nodes import Site
from rebatch.pipeline.ownership import Ledger
from rebatch.pipeline.plan import PRELOADED, Plan, make_plan
from rebatch.pipeline.reusing import Roles, Wait
from rebatch.pipeline.summary import gather
from rebatch.pipeline.tasks import IDENTIFY, EntryTask, InTurnTask, ModelTask, Task
from rebatch.report import REPORT_FILES, recognising
from rebatch.results import Summary

_LINKS = Path(".snakemake/rebatch")


def _link(name: str, target: Path) -> Path:
    """Rules reach users' folders through a link, since `{x}` and `<x>` are special in a pattern."""
    link = _LINKS / short_hash(str(target)) / name
    link.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)
    return link


class Run:
    def __init__(
        self, config: Mapping[str, Any], site: Site | None, wait: Wait | None = None
    ) -> None:
        """A cluster job parses the Snakefile again, but has no `site`, and does not plan."""
        self.config = Config.of(dict(config)).anchored()
        self._plan = make_plan(self.config, site) if site else None
        self.site = site
        root = _link("out", self.config.outdir)
        self._work = f"{root}/{tasks.WORK}"
        self.reports = [f"{root}/{name}" for name in REPORT_FILES]
        self.report_log = f"{self._work}/report.log"
        # This file exists only if the report of the current plan says that all models passed.
        self.marker = f"{self._work}/passed-{self._plan.version if self._plan else 'unplanned'}"
        package = _link("rebatch", Path(rebatch.__file__).resolve().parent).absolute()
        self.launcher = str(package / "pipeline" / "launch.py")
        self.gpus = resources.gpus(self.config.providers)
        self._held = contextlib.ExitStack()
        self._tasks = {task.key: task for task in (self._plan.tasks if self._plan else ())}
        self.roles = Roles(self._tasks.values(), wait)
        for warning in self._plan.warnings if self._plan else ():
            print(f"warning: {warning}", file=sys.stderr)

    @property
    def plan(self) -> Plan:
        assert self._plan is not None
        return self._plan

    def record(self, rule: str) -> str:
        return f"{self._work}/{{key}}/{{version}}/{rule}.json"

    def log(self, rule: str) -> str:
        return f"{self._work}/{{key}}/{{version}}/{rule}.log"

    @property
    def final_records(self) -> list[Any]:
        """A function for each, so that a question that has to wait holds up no other job."""
        last = [
            (task, stage)
            for task in self._tasks.values()
            for stage in task.stages
            if stage in ("publish", task.stages[-1])
        ]
        return [lambda _, place=place: self._records(*place) for place in last]

    def inputs(self, rule: str) -> Callable[[Any], list[str]]:
        """The records that a job goes on from. A cluster job has no need to work them out."""

        def find(wildcards: Any) -> list[str]:
            task = self._tasks.get(wildcards.key)
            needed = self.needed(task, task.stage_of(rule), rule) if task else ()
            return [record for place in needed for record in self._records(*place)]

        return find

    def roster(self, rule: str) -> Callable[[Any], list[str]]:
        """The record of the entry's series, as an input that outdates no finished job.

        Snakemake honours `ancient` only for a file that exists.
        """

        def find(wildcards: Any) -> list[str]:
            if (task := self._tasks.get(wildcards.key)) is None:
                return []
            entry = self._tasks.get(task.entry)
            is_due = not task.record(task.stage_of(rule)).exists()
            is_needed = entry and (is_due or entry.record(IDENTIFY).exists())
            return self._records(entry, IDENTIFY) if entry and is_needed else []

        return find

    def needed(self, task: Task, stage: str, rule: str) -> Iterator[tuple[Task, str]]:
        """The stages that have to come before this one."""
        if isinstance(task, InTurnTask):
            yield from ((member, "benchmark") for member in self.roles.members(task))
        elif isinstance(task, EntryTask):
            for member in (self._tasks[key] for key in task.members if key not in task.known):
                assert isinstance(member, ModelTask)
                if before := member.stage_before("convert"):
                    yield member, before
        elif isinstance(task, ModelTask) and (before := task.stage_before(stage)):
            yield task, before
        # So that `--forcerun benchmark` gives the whole series the new timings.
        if rule != stage and (measured := self.roles.measured_by(task, stage)):
            yield measured, stage

    def _records(self, task: Task, stage: str) -> list[str]:
        rule = self.roles.rule(task, stage)
        return [f"{self._work}/{task.key}/{task.versions[stage]}/{rule}.json"] if rule else []

    def memory(self, rule: str) -> Callable[[Any, int], int]:
        return lambda wildcards, attempt: resources.memory_mib(rule, self._size(wildcards), attempt)

    def minutes(self, rule: str) -> Callable[[Any, int], int]:
        return lambda wildcards, attempt: resources.minutes(rule, self._size(wildcards), attempt)

    def _size(self, wildcards: Any) -> int:
        """Only the controller's requests count, so a cluster job need not know."""
        task = self._tasks.get(wildcards.key)
        if isinstance(task, InTurnTask):
            return sum(member.size for member in self.roles.members(task))
        return task.size if task else 0

    def start(self) -> None:
        """Write the tasks for the jobs to read, and delete the report, which is now out of date."""
        work = self.plan.outdir / tasks.WORK
        try:
            work.mkdir(parents=True, exist_ok=True)
            self._held.enter_context(tasks.locked(work / "lock", self.plan.outdir))
        except OSError as error:
            raise UsageError(
                f"outdir: cannot write to {self.plan.outdir}: {error.strerror}. Choose another."
            ) from error
        for stale in work.glob("passed-*"):
            stale.unlink(missing_ok=True)
        Ledger(self.plan.outdir).save_migrated()
        for path in filter(recognising.is_report, (self.plan.outdir / n for n in REPORT_FILES)):
            with contextlib.suppress(OSError):  # reported at the end, when it cannot be written
                path.unlink()
        tasks.write(self.plan, work / "plan.json")
        for task in self._tasks.values():
            described = task.home / "task.json"
            if tasks.read(type(task), described) != task:
                tasks.write(task, described)
            for folder in task.home.iterdir():
                if folder.is_dir() and folder.name not in task.versions.values():
                    shutil.rmtree(folder, ignore_errors=True)

    def preload(self) -> None:
        """For a run whose jobs all run on this machine, in this Python environment."""
        if self.plan.suits_a_preloader:
            self._held.enter_context(preloading.serving(PRELOADED))

    def release(self) -> None:
        self._held.close()

    def finish(self) -> Summary:
        summary = gather(self.plan)
        if not all(recognising.is_report(Path(path)) for path in self.reports):
            from rebatch.report import terminal, write  # matplotlib is slow to import

            try:
                write.write_reports(summary, self.plan.outdir)
            except RebatchError as error:  # the run has failed already, and its table still follows
                terminal.say(f"error: {error}")
        self.release()
        return summary


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """End the run with the message alone. Snakemake would add a traceback."""
    try:
        yield
    except RebatchError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(error.exit_status) from None
