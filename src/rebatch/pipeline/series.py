"""Which models of a checkpoint entry are a series: the same graph, with other weights.

Planning opens no model, so the entry's `identify` job finds that out, on the submit host.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pydantic import RootModel

from rebatch.api.sources import architecture_of
from rebatch.errors import ModelError
from rebatch.files import stamps
from rebatch.pipeline import tasks
from rebatch.pipeline.tasks import IDENTIFY, EntryTask, Identified, InTurnTask, ModelTask, Task
from rebatch.results import ModelResult, Source


class Roster(RootModel[dict[str, Identified]]):
    """The record of `identify`: the entry's models by their keys, in natural order."""

    @staticmethod
    def of(task: Task) -> Roster | None:
        entry = tasks.read(EntryTask, task.home.with_name(task.entry) / "task.json")
        return tasks.read(Roster, entry.record(IDENTIFY)) if entry else None

    def architecture(self, key: str, source: Source) -> str | None:
        """None also if the file that was converted is not the one that was identified."""
        model = self.root[key]
        return model.architecture if source.stamps.get(model.path) == model.stamp else None

    def series(self, keys: Iterable[str] | None = None) -> dict[str, list[str]]:
        """The keys of all models, or else these keys, by their architecture."""
        found: dict[str, list[str]] = {}
        for key in self.root if keys is None else keys:
            if architecture := self.root[key].architecture:
                found.setdefault(architecture, []).append(key)
        return found

    def before(self, key: str) -> list[str]:
        """The keys of the earlier models of this one's series, the nearest first."""
        members = self.series().get(self.root[key].architecture or "", [key])
        return members[: members.index(key)][::-1]

    def in_turn(self, task: InTurnTask) -> list[str]:
        """Only one checkpoint of a series runs at a time, so the last one stands for it."""
        last = [members[-1] for members in self.series(task.candidates).values()]
        return last if len(last) > 1 else []


def members_in_turn(task: InTurnTask) -> list[ModelTask]:
    roster = Roster.of(task)
    return [task.model(key) for key in (roster.in_turn(task) if roster else ())]


def name_for(task: ModelTask, checkpoint: str, name: str) -> str:
    """What this model's results call another. In `step_*/policy.onnx`, only the folders differ."""
    is_clear = name != task.found.name or checkpoint == task.found.checkpoint
    return name if is_clear else f"{checkpoint}/{name}"


def identify(entry: EntryTask) -> Roster:
    return Roster({key: entry.known.get(key) or _opened(entry.model(key)) for key in entry.members})


def _opened(task: ModelTask) -> Identified:
    before = task.stage_before("convert")
    made = (before and tasks.read(ModelResult, task.record(before))) or task.empty_result()
    path = Path(made.source.path)
    stamp = stamps.stamp(path)
    try:
        found = architecture_of(path) if made.status == "pass" else None
    except (ModelError, OSError):  # `convert` meets the same fault, and reports it
        found = None
    return Identified(
        version=task.versions["convert"], path=str(path), stamp=stamp, architecture=found
    )
