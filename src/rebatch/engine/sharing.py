"""Find the inputs that, if they were shared, would save a loop."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence

from rebatch.engine.transform import Transform
from rebatch.errors import RebatchError
from rebatch.graph.shapes import dims_of
from rebatch.results import Conversion
from rebatch.settings import Axis

_MAX_ELEMENTS = 16  # an input up to this size may be a setting, such as a rate or an axis
_MAX_CANDIDATES = 4  # each one costs a conversion


def advice(transform: Transform, conversion: Conversion) -> list[str]:
    """A note that gives the option, if a conversion with it has fewer nodes in loops."""
    names = _candidates(transform, conversion) if _cost(conversion) else []
    if not names or (best := _cost_if_shared(transform, conversion, names)) is None:
        return []
    for name in list(names):
        others = [other for other in names if other != name]
        if others and _cost_if_shared(transform, conversion, others) == best:
            names = others
    flags = " ".join(f"--axis {shlex.quote(f'{name}=shared')}" for name in names)
    subject = f"{' and '.join(map(repr, names))} {'is' if len(names) == 1 else 'are'}"
    if not conversion.looped:
        gain = "The rows then need not be sorted into groups by the branch that they take."
    else:
        gain = f"{best} of the {_cost(conversion)} looped nodes then remain." if best else ""
    gain = gain or "No node then needs a loop."
    return [f"If {subject} the same for all rows, pass `{flags}`. {gain}"]


def _cost(conversion: Conversion) -> int:
    return len(conversion.looped) + len(conversion.grouped)


def _candidates(transform: Transform, conversion: Conversion) -> list[str]:
    """The small inputs and those without a batch axis, but not the states or the main input."""
    sizes = {
        value.name or "": math.prod(size or math.inf for size in dims)
        for value, choice in transform.inputs.items()
        if choice.axis != "shared" and (dims := dims_of(value)) is not None
    }
    axes = {name: conversion.inputs[name].axis for name in sizes}
    main = max(sizes, key=lambda name: (axes[name] != "new", sizes[name]), default=None)
    found = [
        name
        for name in sorted(sizes, key=sizes.__getitem__)
        if name != main and name not in conversion.state.values()
        if sizes[name] <= _MAX_ELEMENTS or axes[name] == "new"
    ]
    return found[:_MAX_CANDIDATES]


def _cost_if_shared(
    transform: Transform, conversion: Conversion, names: Sequence[str]
) -> int | None:
    """None unless sharing these inputs saves something, and leaves the outputs batched."""
    axes: dict[str, Axis] = {name: choice.axis for name, choice in conversion.inputs.items()}
    changed = transform.settings.model_copy(update={"axes": axes | dict.fromkeys(names, "shared")})
    try:
        _, other = Transform(transform.copy_model(), changed).run()
    except RebatchError:
        return None
    before, after = (
        sum(choice.axis == "shared" for choice in made.outputs.values())
        for made in (conversion, other)
    )
    return _cost(other) if _cost(other) < _cost(conversion) and after <= before else None
