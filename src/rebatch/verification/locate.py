"""Read the intermediate values of both models, matched by name, to find where they diverge."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from rebatch.errors import RebatchError
from rebatch.graph import instrument, queries
from rebatch.graph.operators import RESHAPING
from rebatch.graph.shapes import fixed_shape_of
from rebatch.runtime.arrays import Array, Row
from rebatch.sampling.pair import ModelPair
from rebatch.signature.rows import find_axis, split
from rebatch.verification.compare import Tolerance
from rebatch.verification.mismatch import RowMismatch

_MAX_BYTES = 1 << 30


def _value_reader(pair: ModelPair, path: Path, names: Collection[str]) -> Callable[[Row], Row]:
    """Return a function that runs the model at `path` and returns those of `names` that it has."""
    model = instrument.open_model(path)
    original_values, model_values = (
        instrument.computed_values(pair.model),
        instrument.computed_values(model),
    )
    found = {
        name: next(
            (n for n in _names_before_reshapes(original_values, name) if n in model_values), ""
        )
        for name in names
    }
    sources = {name: source for name, source in found.items() if source}
    if not sources:
        return lambda feed: {}
    instrument.expose(model, [model_values[source] for source in sources.values()])
    session = instrument.start_session(model, pair.settings)

    def run(feed: Row) -> Row:
        results = session.run(feed)
        return {name: results[source] for name, source in sources.items()}

    return run


def _names_before_reshapes(original_values: Mapping[str, ir.Value], name: str) -> Iterator[str]:
    """Yield a value's name, and then the names of the values that it is a reshape of.

    Batching merges consecutive reshapes, so the batched model may have only an earlier name.
    """
    value = original_values.get(name)
    while value is not None:
        yield value.name or ""
        node = value.producer()
        value = node.inputs[0] if node is not None and queries.operator(node) in RESHAPING else None


def to_trace(pair: ModelPair, mismatch: RowMismatch) -> RowMismatch:
    """The mismatch, with the feed on which the batched model's values are read.

    An original that takes groups has the row in every slot, so the batched model must too.
    """
    if pair.grouped is None:
        return mismatch
    copies = [mismatch.row or 0] * mismatch.trial.size
    feed = {
        name: array if axis == "shared" else array.take(copies, 0 if axis == "new" else axis)
        for name, array in mismatch.feed.items()
        for axis in [pair.axes[name]]
    }
    return replace(mismatch, feed=feed)


def extract_row(
    pair: ModelPair, whole: Array, shape: tuple[int, ...], mismatch: RowMismatch
) -> Array | None:
    """Cut the mismatched row out of a batched value, or return None if its layout is unknown."""
    count, row = mismatch.trial.size, mismatch.row or 0
    if pair.grouped is not None:  # the values inside hold groups, and only the outputs hold rows
        slots = pair.grouped.frozen.slots
        if (group := _part(whole, shape, math.ceil(count / slots), row // slots)) is not None:
            return group
    return _part(whole, shape, count, row)


def _part(whole: Array, shape: tuple[int, ...], count: int, row: int) -> Array | None:
    if (axis := find_axis(shape, whole.shape, count)) is not None:
        return split(whole, axis, count)[row]
    if whole.ndim and whole.shape[0] == count and whole[row].size == math.prod(shape):
        return whole[row].reshape(shape)
    return None


def batched_values(
    pair: ModelPair, mismatches: Sequence[RowMismatch], names: Collection[str]
) -> list[Row]:
    """For each mismatch, return its row of the named values inside the batched model.

    A value is left out if the batched model lacks it, its shape is unknown or it takes too much
    memory.
    """
    original_values = instrument.computed_values(pair.model)
    names = [name for name in names if name in original_values]
    mismatches = [to_trace(pair, mismatch) for mismatch in mismatches]
    values_by_id: dict[int, Row] = {}
    with contextlib.suppress(RebatchError):
        run = _value_reader(pair, pair.batched, names) if names else None
        for _, group in itertools.groupby(mismatches, lambda mismatch: id(mismatch.feed)):
            batch = list(group)
            annotate_for(pair, batch[0])
            sizes = {name: fixed_shape_of(original_values[name]) for name in names}
            shapes = {name: shape for name, shape in sizes.items() if shape is not None}
            row_bytes = 4 * sum(map(math.prod, shapes.values()))
            if run is None or row_bytes * (batch[0].trial.size + len(mismatches)) > _MAX_BYTES:
                continue
            whole = run(batch[0].feed)
            for mismatch in batch:
                row_values = {
                    n: extract_row(pair, a, shapes[n], mismatch)
                    for n, a in whole.items()
                    if n in shapes
                }
                values_by_id[id(mismatch)] = {
                    n: a.copy() for n, a in row_values.items() if a is not None
                }
    return [values_by_id.get(id(mismatch), {}) for mismatch in mismatches]


def annotate_for(pair: ModelPair, mismatch: RowMismatch) -> None:
    """Infer the original's shapes for the input sizes of this mismatch."""
    row = mismatch.trial.steps[mismatch.step][0]
    pair.sampler.annotate({name: array.shape for name, array in row.items()})


def first_divergent_node(
    pair: ModelPair, mismatch: RowMismatch, tolerance: Tolerance
) -> str | None:
    """Name the original's first node whose result differs in the mismatched row."""
    if mismatch.row is None:
        return None
    annotate_for(pair, mismatch)
    original_values = instrument.computed_values(pair.model)
    bytes_left, names = _MAX_BYTES // mismatch.trial.size, set()
    for name, value in original_values.items():
        bytes_left -= 4 * math.prod(fixed_shape_of(value) or ())
        names |= {name} if bytes_left > 0 else set()
    try:
        in_batched = _value_reader(pair, pair.batched, names)(to_trace(pair, mismatch).feed)
        row = mismatch.trial.steps[mismatch.step][mismatch.row]
        in_original = _value_reader(pair, pair.original, in_batched)(row)
    except RebatchError:
        return None
    for name, value in original_values.items():
        node = value.producer()
        if (
            node is not None
            and name in in_original
            and in_original[name].dtype == in_batched[name].dtype
        ):
            got = extract_row(pair, in_batched[name], in_original[name].shape, mismatch)
            if got is not None and tolerance.gap(name, got, in_original[name]).tolerance_ratio > 1:
                return f"{queries.label(node)} ({node.op_type})"
    return None
