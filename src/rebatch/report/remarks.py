"""What there is to say about a run's models, with each thing said once for all that it concerns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from rebatch.numbered import fold
from rebatch.report import wording
from rebatch.report.sections import Section
from rebatch.results import ModelResult, Summary

_FIGURE = re.compile(r"[0-9][0-9,.]*(e[+-][0-9]+)?")


def label(checkpoint: str, name: str | None = None) -> str:
    """How a model is named, or without `name` a checkpoint's models in turn."""
    return f"{checkpoint}/{name}" if name is not None else f"{checkpoint} (all in turn)"


def labels(models: Iterable[tuple[str, str]]) -> str:
    """Name the models, which are given by checkpoint and name, with each checkpoint once."""
    names: dict[str, list[str]] = {}
    for checkpoint, name in models:
        names.setdefault(checkpoint, []).append(name)
    return "; ".join(fold(label(each, ", ".join(fold(own))) for each, own in names.items()))


def in_section(
    section: Section, about: Callable[[ModelResult], Iterable[str]]
) -> list[tuple[list[ModelResult], str]]:
    """Each remark with its models. Of those that differ in figures, the last."""
    alike: dict[object, list[tuple[ModelResult, str]]] = {}
    for model in section.models:
        shapes: list[str] = []
        for text in fold(filter(None, about(model))):
            shapes.append(shape := _FIGURE.sub("0", text))
            alike.setdefault((shape, shapes.count(shape)), []).append((model, text))
    found = []
    for said in alike.values():
        last, text = section.name(said[-1][0]), said[-1][1]
        if any(other != text for _, other in said):
            text += f" (The figures are those of {last}. summary.json has each model's.)"
        found.append(([model for model, _ in said], text))
    return found


def in_run(
    sections: Sequence[Section], about: Callable[[ModelResult], Iterable[str]]
) -> list[tuple[str, str]]:
    """Each remark with the labels of its models."""
    return _by_text(
        (model.checkpoint, model.name, text)
        for section in sections
        for models, text in in_section(section, about)
        for model in models
    )


def reused_timings(summary: Summary) -> list[tuple[str, str]]:
    """Where timings come from, with the labels of the models that took them."""
    reusing = (model for model in summary.models if model.timings_from)
    return _by_text((m.checkpoint, m.name, wording.timings_from(m)) for m in reusing)


def not_compared(summary: Summary) -> list[tuple[str, str]]:
    """Each reason why the baseline says nothing, with the labels of its models."""
    return _by_text((each.checkpoint, each.name, each.reason) for each in summary.not_compared)


def doubtful_changes(summary: Summary) -> list[tuple[str, str]]:
    """Each reason to distrust a comparison with the baseline, with the labels of its models."""
    return _by_text((c.checkpoint, c.name, c.unreliable) for c in summary.changes if c.unreliable)


def _by_text(said: Iterable[tuple[str, str, str]]) -> list[tuple[str, str]]:
    models: dict[str, list[tuple[str, str]]] = {}
    for checkpoint, name, text in said:
        models.setdefault(text, []).append((checkpoint, name))
    return [(labels(group), text) for text, group in models.items()]


def doubts(model: ModelResult) -> Iterator[str]:
    yield wording.unreliable(model.recommendation)
    yield wording.unreliable(model.tuning)


def notes(model: ModelResult) -> Iterator[str]:
    """All that a model's stages have noted, apart from their `doubts`."""
    yield from model.notes
    if check := model.verification:
        yield from wording.accepted(check)
        yield check.padding_warning or ""
    for stage in (model.verification, model.conversion, model.tuning):
        yield from stage.notes if stage else ()
