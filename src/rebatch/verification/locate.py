"""Match the values inside the two models by name, to see where they part."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from rebatch.errors import RebatchError
from rebatch.graph import queries
from rebatch.graph.operators import RESHAPING
from rebatch.graph.shapes import fixed_shape_of
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair
from rebatch.signature.rows import find_axis, split
from rebatch.verification import instrument
from rebatch.verification.compare import Tolerance
from rebatch.verification.sweep import RowMismatch

_MAX_BYTES = 1 << 30


def _showing(pair: ModelPair, path: Path, names: Collection[str]) -> Callable[[Row], Row]:
    """A function that runs a model and returns those of the named values that it has."""
    model = instrument.open_model(path)
    known, own = instrument.computed(pair.model), instrument.computed(model)
    found = {name: next((n for n in _same_elements(known, name) if n in own), "") for name in names}
    shown = {name: source for name, source in found.items() if source}
    if not shown:
        return lambda feed: {}
    instrument.expose(model, [own[source] for source in shown.values()])
    session = instrument.start(model, pair.settings)

    def run(feed: Row) -> Row:
        results = session.run(feed)
        return {name: results[source] for name, source in shown.items()}

    return run


def _same_elements(known: Mapping[str, ir.Value], name: str) -> Iterator[str]:
    """A name, and those of the values that it is a reshape of. Batching merges such chains."""
    value = known.get(name)
    while value is not None:
        yield value.name or ""
        node = value.producer()
        value = node.inputs[0] if node is not None and node.op_type in RESHAPING else None


def _own_row(whole: Array, shape: tuple[int, ...], suspect: RowMismatch) -> Array | None:
    count, row = suspect.trial.size, suspect.row or 0
    if (axis := find_axis(shape, whole.shape, count)) is not None:
        return split(whole, axis, count)[row]
    if whole.ndim and whole.shape[0] == count and whole[row].size == math.prod(shape):
        return whole[row].reshape(shape)
    return None


def batched_values(
    pair: ModelPair, suspects: Sequence[RowMismatch], names: Collection[str]
) -> list[Row]:
    """Each suspect's row of some values inside the batched model, as far as they can be had."""
    known = instrument.computed(pair.model)
    names = [name for name in names if name in known]
    seen: dict[int, Row] = {}
    with contextlib.suppress(RebatchError):
        run = _showing(pair, pair.batched, names) if names else None
        for _, group in itertools.groupby(suspects, lambda suspect: id(suspect.feed)):
            batch = list(group)
            _annotate_for(pair, batch[0])
            sizes = {name: fixed_shape_of(known[name]) for name in names}
            shapes = {name: shape for name, shape in sizes.items() if shape is not None}
            row_bytes = 4 * sum(map(math.prod, shapes.values()))
            if run is None or row_bytes * (batch[0].trial.size + len(suspects)) > _MAX_BYTES:
                continue
            whole = run(batch[0].feed)
            for suspect in batch:
                own = {n: _own_row(a, shapes[n], suspect) for n, a in whole.items() if n in shapes}
                seen[id(suspect)] = {n: a.copy() for n, a in own.items() if a is not None}
    return [seen.get(id(suspect), {}) for suspect in suspects]


def _annotate_for(pair: ModelPair, suspect: RowMismatch) -> None:
    """Work out the original's shapes for the sizes that this suspect's rows have."""
    row = suspect.trial.steps[suspect.step][0]
    pair.sampler.annotate({name: array.shape for name, array in row.items()})


def first_divergent_node(pair: ModelPair, suspect: RowMismatch, tolerance: Tolerance) -> str | None:
    """The original's first node whose result differs in the suspect's row."""
    if suspect.row is None:
        return None
    _annotate_for(pair, suspect)
    known = instrument.computed(pair.model)
    room, names = _MAX_BYTES // suspect.trial.size, set()
    for name, value in known.items():
        room -= 4 * math.prod(fixed_shape_of(value) or ())
        names |= {name} if room > 0 else set()
    try:
        theirs = _showing(pair, pair.batched, names)(suspect.feed)
        row = suspect.trial.steps[suspect.step][suspect.row]
        ours = _showing(pair, pair.original, theirs)(row)
    except RebatchError:
        return None
    for name, value in known.items():
        node = value.producer()
        if node is not None and name in ours and ours[name].dtype == theirs[name].dtype:
            got = _own_row(theirs[name], ours[name].shape, suspect)
            if got is not None and tolerance.gap(name, got, ours[name]).used > 1:
                return f"{queries.label(node)} ({node.op_type})"
    return None
