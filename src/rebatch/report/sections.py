"""Divide a run's models into what is shown together: a series, or a model by itself."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from rebatch.numbered import fold
from rebatch.results import ModelResult, NodeTimings, Summary, Tuning


@dataclass(frozen=True)
class Section:
    models: list[ModelResult]
    nodes: list[NodeTimings]
    entry: str

    def name(self, model: ModelResult) -> str:
        """The models of `step_*/policy.onnx` differ only in their checkpoints."""
        return model.name if self._names_differ else model.label

    def names(self, models: Iterable[ModelResult]) -> list[str]:
        return fold(map(self.name, models))

    @cached_property
    def _names_differ(self) -> bool:
        return len({model.name for model in self.models}) == len(self.models)

    @property
    def title(self) -> str:
        names = self.names(self.models)
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"

    @property
    def not_passed(self) -> list[ModelResult]:
        return [model for model in self.models if model.status != "pass"]

    @property
    def status(self) -> str:
        return self.not_passed[-1].status if self.not_passed else "pass"

    @cached_property
    def example(self) -> ModelResult:
        """The model that stands for what all have in common: the last of those that got far."""
        return max(
            reversed(self.models),
            key=lambda m: (m.status == "pass", bool(m.benchmark), bool(m.conversion)),
        )

    @property
    def has_one_timing(self) -> bool:
        return all(m.benchmark == self.example.benchmark for m in self.models if m.benchmark)

    def converts_differently(self, model: ModelResult) -> bool:
        own, usual = model.conversion, self.example.conversion
        return bool(own and usual and (own.axes, own.looped) != (usual.axes, usual.looped))

    def tunes_differently(self, model: ModelResult) -> bool:
        own, usual = model.tuning, self.example.tuning
        return bool(own and usual and _plan(own) != _plan(usual))

    def stands_out(self, model: ModelResult) -> bool:
        differs = self.converts_differently(model) or self.tunes_differently(model)
        return model is not self.example and (differs or model.status != "pass")


def _plan(tuning: Tuning) -> tuple[str, list[str]]:
    return tuning.kept, [layer.form for layer in tuning.layers]


def sections(summary: Summary) -> list[Section]:
    """In the order of the summary's models. A series has the place of the first that it holds."""
    by_label = {model.label: model for model in summary.models}
    section_of: dict[int, Section] = {}
    for series in summary.series:
        members = [by_label[label] for label in series.models]
        section_of |= dict.fromkeys(map(id, members), Section(members, series.nodes, series.entry))
    found = [
        section_of.get(id(model)) or Section([model], [], model.checkpoint)
        for model in summary.models
    ]
    return list({id(section): section for section in found}.values())
