"""Decide whether a stage measures for itself, or reuses what was measured for its series.

The two are different rules, since only the first needs a node of its own. The answer may depend on
jobs of this run, so it is given late: `wait` interrupts the question until such a job has finished,
and Snakemake then asks it again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from rebatch.pipeline import tasks, timings
from rebatch.pipeline.series import Roster
from rebatch.pipeline.tasks import IDENTIFY, REUSING, EntryTask, InTurnTask, ModelTask, Task
from rebatch.results import ModelResult

Wait = Callable[[Task, str], object]


class Roles:
    def __init__(self, planned: Iterable[Task], wait: Wait | None) -> None:
        """Without `wait`, as in a dry run, a stage that is in doubt measures for itself."""
        self._tasks = {task.key: task for task in planned}
        self._wait = wait
        self._rules: dict[tuple[str, str], str | None] = {}
        self._rosters: dict[str, Roster] = {}
        self.in_doubt: set[tuple[str, str]] = set()  # the key and stage of each such guess
        self._pending: dict[tuple[str, str, str], list[Task]] = {}  # each in natural order
        for task in self._tasks.values():
            for stage in REUSING.keys() & task.versions:
                if (record := task.record(stage)).exists():
                    self._rules[task.key, stage] = record.stem
                else:
                    self._pending.setdefault(_kind(task, stage), []).append(task)

    def rule(self, task: Task, stage: str) -> str | None:
        """The rule that does this stage, or None if there is nothing to time in turn."""
        if stage not in REUSING:
            return stage
        if (task.key, stage) not in self._rules:
            try:
                self._rules[task.key, stage] = self._decide(task, stage)
            except _Unknown:
                self._rules[task.key, stage] = stage
                self.in_doubt.add((task.key, stage))
        return self._rules[task.key, stage]

    def roster(self, task: Task) -> Roster:
        if task.entry not in self._rosters:
            entry = self._tasks[task.entry]
            self._require(entry, IDENTIFY)
            self._rosters[task.entry] = Roster.model_validate_json(
                entry.record(IDENTIFY).read_bytes()
            )
        return self._rosters[task.entry]

    def members(self, task: InTurnTask) -> list[Task]:
        """In doubt, the last model of each size stands for a series."""
        try:
            return [self._tasks[key] for key in self.roster(task).in_turn(task)]
        except _Unknown:
            return list(
                {self._tasks[key].size: self._tasks[key] for key in task.candidates}.values()
            )

    def measured_by(self, task: Task, stage: str) -> Task | None:
        """The model of this one's series that was timed in an earlier run, if it is listed."""
        series = self._series(task, stage)
        return self._measured.get(series) if series else None

    @functools.cached_property
    def _measured(self) -> dict[object, Task]:
        return {
            self._series(task, stage): task
            for task in reversed(self._tasks.values())
            for stage in REUSING.keys() & task.versions
            if task.record(stage, rule=stage).exists()
        }

    def _series(self, task: Task, stage: str) -> object:
        entry = self._tasks[task.entry]
        assert isinstance(entry, EntryTask)
        known = entry.known.get(task.key)
        return known and known.architecture and (_kind(task, stage), known.architecture)

    def _decide(self, task: Task, stage: str) -> str | None:
        members = [task]
        if isinstance(task, InTurnTask):
            members = [self._tasks[key] for key in self.roster(task).in_turn(task)]
            if not members:
                return None
        pending = self._pending[_kind(task, stage)]
        earlier = pending[: [other.key for other in pending].index(task.key)]
        if task.settings.time_every_model or not (earlier or timings.may_have(task, stage)):
            return stage
        roster = self.roster(task)
        for member in members if stage != "tune" else ():
            self._require(member, "publish")
            published = tasks.read(ModelResult, member.record("publish"))
            if published is None or published.status != "pass":
                return REUSING[stage]  # it only passes the failure on
        if (path := timings.path_for(task, stage, roster)) is None:
            is_unreadable = isinstance(task, ModelTask) and not roster.root[task.key].architecture
            return REUSING[stage] if is_unreadable else stage
        stored = tasks.read(timings.Stored, path)
        if stored and not timings.is_unreliable(stage, stored.model or stored.in_turn):
            return REUSING[stage]
        in_series = {*roster.before(task.key)} if isinstance(task, ModelTask) else None
        for other in earlier:
            if (in_series is None or other.key in in_series) and self.rule(other, stage) == stage:
                self._require(other, stage)
                if path.exists() and timings.path_for(other, stage, roster) == path:
                    return REUSING[stage]
        return stage

    def _require(self, task: Task, stage: str) -> None:
        if not task.record(stage).exists():
            if self._wait is None:
                raise _Unknown
            self._wait(task, stage)


class _Unknown(Exception):
    """A dry run would have to wait for a job."""


def _kind(task: Task, stage: str) -> tuple[str, str, str]:
    return task.entry, stage, timings.conditions(task, stage)
