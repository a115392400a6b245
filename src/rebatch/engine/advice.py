"""Find the options that save a loop or lift a refusal. Each is tried before it is offered."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence

from rebatch.engine.outputs import PAD_IT
from rebatch.engine.transform import Transform
from rebatch.errors import RebatchError
from rebatch.graph.shapes import dims_of
from rebatch.results import Conversion
from rebatch.settings import Axis

_MAX_ELEMENTS = 16  # an input up to this size may be a setting, such as a rate or an axis
_MAX_CANDIDATES = 4  # each one costs a conversion
_NO_LOOP = "No node then needs a loop."


def on_loops(transform: Transform, conversion: Conversion) -> list[str]:
    """A note that gives the option, if a conversion with shared inputs has fewer nodes in loops."""
    if not _cost(conversion) or not (found := _best_sharing(transform)):
        return []
    names, other = found
    before, after = (
        sum(choice.axis == "shared" for choice in made.outputs.values())
        for made in (conversion, other)
    )
    if (best := _cost(other)) >= _cost(conversion) or after > before:
        return []
    if not conversion.looped:
        gain = "The rows then need not be sorted into groups by the branch that they take."
    else:
        gain = f"{best} of the {_cost(conversion)} looped nodes then remain." if best else _NO_LOOP
    return [f"{_share(names)} {gain}"]


def on_ragged_output(transform: Transform) -> str:
    """The ways to convert a model that was refused for a ragged output."""
    ways = []
    if found := _best_sharing(transform):
        names, other = found
        ways = [_share(names)] if other.looped else [_share(names), _NO_LOOP]
    try:
        _converted(transform, {}, pad_ragged=True)
    except RebatchError as error:
        return " ".join([*ways, f"Padding does not help. {error}"])
    return " ".join([*ways, f"Otherwise {PAD_IT[0].lower()}{PAD_IT[1:]}" if ways else PAD_IT])


def _share(names: Sequence[str]) -> str:
    flags = " ".join(f"--axis {shlex.quote(f'{name}=shared')}" for name in names)
    subject = f"{' and '.join(map(repr, names))} {'is' if len(names) == 1 else 'are'}"
    return f"If {subject} the same for all rows, pass `{flags}`."


def _cost(conversion: Conversion) -> int:
    return len(conversion.looped) + len(conversion.grouped)


def _best_sharing(transform: Transform) -> tuple[list[str], Conversion] | None:
    """The fewest inputs whose sharing does as well as sharing all candidates, and the result."""

    def if_shared(names: Sequence[str]) -> Conversion | None:
        try:
            return _converted(transform, dict.fromkeys(names, "shared")) if names else None
        except RebatchError:
            return None

    names = _candidates(transform)
    if (best := if_shared(names)) is None:
        return None
    for name in list(names):
        others = [other for other in names if other != name]
        if (made := if_shared(others)) and _cost(made) <= _cost(best):
            names, best = others, made
    return names, best


def _candidates(transform: Transform) -> list[str]:
    """The small inputs and those without a batch axis, but not the states or the main input."""
    sizes = {
        value.name or "": math.prod(size or math.inf for size in dims)
        for value, choice in transform.inputs.items()
        if choice.axis != "shared" and (dims := dims_of(value)) is not None
    }
    axes = _axes(transform)
    main = max(sizes, key=lambda name: (axes[name] != "new", sizes[name]), default=None)
    found = [
        name
        for name in sorted(sizes, key=sizes.__getitem__)
        if name != main and name not in transform.settings.state.values()
        if sizes[name] <= _MAX_ELEMENTS or axes[name] == "new"
    ]
    return found[:_MAX_CANDIDATES]


def _axes(transform: Transform) -> dict[str, Axis]:
    return {value.name or "": choice.axis for value, choice in transform.inputs.items()}


def _converted(transform: Transform, axes: Mapping[str, Axis], **changes: bool) -> Conversion:
    update = {"axes": _axes(transform) | dict(axes), **changes}
    return Transform(transform.copy_model(), transform.settings.model_copy(update=update)).run()[1]
