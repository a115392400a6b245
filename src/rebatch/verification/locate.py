"""Match the values inside the two models by name, to see where they part."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from rebatch import graphs
from rebatch.errors import RebatchError
from rebatch.runtime import Array, Row
from rebatch.sampling.signature import find_axis, split
from rebatch.sampling.subject import Subject
from rebatch.verification import instrument
from rebatch.verification.compare import Tolerance
from rebatch.verification.sweep import Suspect

_MAX_BYTES = 1 << 30


def _showing(subject: Subject, path: Path, names: Collection[str]) -> Callable[[Row], Row]:
    """A function that runs a model and returns those of the named values that it has."""
    model = instrument.open_model(path)
    values = {n: v for n, v in instrument.computed(model).items() if n in names}
    if not values:
        return lambda feed: {}
    instrument.expose(model, values.values())
    session = instrument.start(model, subject.settings)
    return lambda feed: {name: a for name, a in session.run(feed).items() if name in values}


def _own_row(whole: Array, shape: tuple[int, ...], suspect: Suspect) -> Array | None:
    count, row = suspect.trial.size, suspect.row or 0
    if (axis := find_axis(shape, whole.shape, count)) is not None:
        return split(whole, axis, count)[row]
    if whole.ndim and whole.shape[0] == count and whole[row].size == math.prod(shape):
        return whole[row].reshape(shape)
    return None


def batched_values(
    subject: Subject, suspects: Sequence[Suspect], names: Collection[str]
) -> list[Row]:
    """Each suspect's row of some values inside the batched model, as far as they can be had."""
    known = instrument.computed(subject.model)
    shapes = {n: s for n in names if (s := graphs.static(graphs.dims(known[n]))) is not None}
    size = sum(map(math.prod, shapes.values())) * 4
    seen: dict[int, Row] = {}
    affordable = [s for s in suspects if size * (s.trial.size + len(suspects)) <= _MAX_BYTES]
    with contextlib.suppress(RebatchError):
        run = _showing(subject, subject.batched, shapes) if shapes and affordable else None
        for _, group in itertools.groupby(affordable, lambda suspect: id(suspect.feed)):
            batch = list(group)
            whole = run(batch[0].feed) if run else {}
            for suspect in batch:
                own = {n: _own_row(array, shapes[n], suspect) for n, array in whole.items()}
                seen[id(suspect)] = {n: a.copy() for n, a in own.items() if a is not None}
    return [seen.get(id(suspect), {}) for suspect in suspects]


def first_parting(subject: Subject, suspect: Suspect, tolerance: Tolerance) -> str | None:
    """The original's first node whose result differs in the suspect's row."""
    if suspect.row is None:
        return None
    known = instrument.computed(subject.model)
    room, names = _MAX_BYTES // suspect.trial.size, set()
    for name, value in known.items():
        room -= 4 * math.prod(graphs.static(graphs.dims(value)) or ())
        names |= {name} if room > 0 else set()
    try:
        theirs = _showing(subject, subject.batched, names)(suspect.feed)
        row = suspect.trial.steps[suspect.step][suspect.row]
        ours = _showing(subject, subject.original, theirs)(row)
    except RebatchError:
        return None
    for name, value in known.items():
        node = value.producer()
        if node is not None and name in ours and ours[name].dtype == theirs[name].dtype:
            got = _own_row(theirs[name], ours[name].shape, suspect)
            if got is not None and tolerance.gap(name, got, ours[name]).used > 1:
                return f"{graphs.label(node)} ({node.op_type})"
    return None
