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
from rebatch.signature.rows import find_axis, join, split
from rebatch.verification.compare import Tolerance
from rebatch.verification.effort import BATCH_BYTES
from rebatch.verification.faults import Difference

_MAX_BYTES = 3 * BATCH_BYTES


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


def to_trace(pair: ModelPair, difference: Difference) -> Difference:
    """The difference, with the batch on which the batched model's values are read.

    An original that takes groups has the row in every slot, so the batched model must too.
    """
    if pair.grouped is None:
        return difference
    return replace(
        difference, batch=[difference.batch[difference.row or 0]] * difference.trial.size
    )


def extract_row(
    pair: ModelPair, whole: Array, shape: tuple[int, ...], difference: Difference
) -> Array | None:
    """Cut the differing row out of a batched value, or return None if its layout is unknown."""
    count, row = difference.trial.size, difference.row or 0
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
    pair: ModelPair, differences: Sequence[Difference], names: Collection[str]
) -> list[Row]:
    """For each difference, return its row of the named values inside the batched model.

    A value is left out if the batched model lacks it, its shape is unknown or it takes too much
    memory.
    """
    original_values = instrument.computed_values(pair.model)
    names = [name for name in names if name in original_values]
    differences = [to_trace(pair, difference) for difference in differences]
    values_by_id: dict[int, Row] = {}
    with contextlib.suppress(RebatchError):
        run = _value_reader(pair, pair.batched, names) if names else None
        for _, group in itertools.groupby(differences, lambda difference: id(difference.batch)):
            batch = list(group)
            annotate_for(pair, batch[0])
            sizes = {name: fixed_shape_of(original_values[name]) for name in names}
            shapes = {name: shape for name, shape in sizes.items() if shape is not None}
            row_bytes = 4 * sum(map(math.prod, shapes.values()))
            if run is None or row_bytes * (batch[0].trial.size + len(differences)) > _MAX_BYTES:
                continue
            whole = run(join(batch[0].batch, pair.axes))
            for difference in batch:
                row_values = {
                    n: extract_row(pair, a, shapes[n], difference)
                    for n, a in whole.items()
                    if n in shapes
                }
                values_by_id[id(difference)] = {
                    n: a.copy() for n, a in row_values.items() if a is not None
                }
    return [values_by_id.get(id(difference), {}) for difference in differences]


def annotate_for(pair: ModelPair, difference: Difference) -> None:
    """Infer the original's shapes for the input sizes of this difference."""
    pair.sampler.annotate({name: array.shape for name, array in difference.fed.items()})


def first_divergent_node(
    pair: ModelPair, difference: Difference, tolerance: Tolerance
) -> str | None:
    """Name the original's first node whose result differs in the differing row."""
    if difference.row is None:
        return None
    annotate_for(pair, difference)
    original_values = instrument.computed_values(pair.model)
    bytes_left, names = _MAX_BYTES // difference.trial.size, set()
    for name, value in original_values.items():
        bytes_left -= 4 * math.prod(fixed_shape_of(value) or ())
        names |= {name} if bytes_left > 0 else set()
    try:
        feed = join(to_trace(pair, difference).batch, pair.axes)
        in_batched = _value_reader(pair, pair.batched, names)(feed)
        in_original = _value_reader(pair, pair.original, in_batched)(difference.fed)
    except RebatchError:
        return None
    for name, value in original_values.items():
        node = value.producer()
        if (
            node is not None
            and name in in_original
            and in_original[name].dtype == in_batched[name].dtype
        ):
            got = extract_row(pair, in_batched[name], in_original[name].shape, difference)
            if got is not None and tolerance.gap(name, got, in_original[name]).tolerance_ratio > 1:
                return f"{queries.label(node)} ({node.op_type})"
    return None
