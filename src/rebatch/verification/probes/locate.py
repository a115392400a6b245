"""Read the intermediate values of both models, matched by name, to find where they diverge."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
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
from rebatch.verification.probes.discontinuities import (
    find_discontinuities,
    followed_nodes,
    outside_loops,
)
from rebatch.verification.probes.loop_trace import LoopTrace, run_traced

_MAX_BYTES = 3 * BATCH_BYTES

# Each difference, with the values that have been read for its row.
_Rows = list[tuple[Difference, Row]]


def _value_reader(pair: ModelPair, path: Path, names: Collection[str]) -> Callable[[Row], Row]:
    """Return a function that runs the model at `path` and returns those of `names` that it has."""
    model = instrument.open_model(path)
    original_values = instrument.computed_values(pair.model)
    model_values, sources = instrument.computed_values(model), {}
    for name in names:
        earlier = _names_before_reshapes(original_values, name)
        if source := next((other for other in earlier if other in model_values), None):
            sources[name] = source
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


def _to_trace(pair: ModelPair, difference: Difference) -> Difference:
    """The difference, with the batch on which the batched model's values are read.

    An original that takes groups has the row in every slot, so the batched model must too.
    """
    if pair.grouped is None:
        return difference
    row = difference.batch[difference.row or 0]
    return replace(difference, batch=[row] * difference.trial.size)


def _extract_row(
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


def batched_values(pair: ModelPair, differences: Sequence[Difference]) -> list[Row]:
    """For each difference, its row of the discontinuous operators' inputs in the batched model.

    An input is under its name or, inside a loop, under the key of each turn. The outputs of the run
    that exposed the former are there too. A value is left out if the batched model lacks its name,
    its shape is unknown or it takes too much memory.
    """
    rows: _Rows = [(_to_trace(pair, difference), {}) for difference in differences]
    for read in (_read_outside_loops, _read_turns):
        with contextlib.suppress(RebatchError):
            read(pair, rows)
    return [values for _, values in rows]


def _read_outside_loops(pair: ModelPair, rows: _Rows) -> None:
    computed = instrument.computed_values(pair.model)
    inputs = [site.input_name for site in find_discontinuities(pair.model)]
    wanted = {n: computed[n] for n in (*inputs, *pair.interface.outputs) if n in computed}
    run = _value_reader(pair, pair.batched, wanted)
    for first, batch in _by_batch(pair, rows):
        shapes = [shape for shape in map(fixed_shape_of, wanted.values()) if shape is not None]
        if 4 * sum(map(math.prod, shapes)) * (first.trial.size + len(rows)) <= _MAX_BYTES:
            for name, whole in run(join(first.batch, pair.axes)).items():
                _share_out(pair, name, whole, wanted[name], batch)


def _read_turns(pair: ModelPair, rows: _Rows) -> None:
    if not (sites := [site for site in find_discontinuities(pair.model) if site.is_looped]):
        return
    model = instrument.open_model(pair.batched)
    run_once = set(outside_loops(model))
    uses = {
        value.name: (node, k)
        for node in reversed(followed_nodes(model))
        for k, value in enumerate(node.inputs)
        if value is not None and node not in run_once
    }
    traces = [
        LoopTrace(site, model.graph, *uses[site.input_name], can_override=False)
        for site in sites
        if site.input_name in uses
    ]
    if not traces:
        return
    session = instrument.start_session(model, pair.settings)
    for first, batch in _by_batch(pair, rows):
        for key, whole in run_traced(session, join(first.batch, pair.axes), traces, {}).items():
            for site in sites:
                if site.turn_of(key) is not None:
                    _share_out(pair, key, whole, site.value, batch)


def _by_batch(pair: ModelPair, rows: _Rows) -> Iterator[tuple[Difference, _Rows]]:
    """Yield each batch's first difference and all of its rows, with the shapes inferred for it."""
    for _, group in itertools.groupby(rows, lambda row: id(row[0].batch)):
        batch = list(group)
        _annotate_for(pair, first := batch[0][0])
        yield first, batch


def _share_out(pair: ModelPair, key: str, whole: Array, original: ir.Value, batch: _Rows) -> None:
    """Give each row its part of `whole`, which is the batched form of the value `original`."""
    if (shape := fixed_shape_of(original)) is not None:
        for difference, values in batch:
            if (part := _extract_row(pair, whole, shape, difference)) is not None:
                values[key] = part.copy()


def _annotate_for(pair: ModelPair, difference: Difference) -> None:
    """Infer the original's shapes for the input sizes of this difference."""
    pair.sampler.annotate({name: array.shape for name, array in difference.fed.items()})


def fitting_names(values: Iterable[ir.Value], most_bytes: int) -> list[str]:
    """The names of the first of these values, as far as they fit in memory together."""
    names = []
    for value in values:
        if (most_bytes := most_bytes - 4 * math.prod(fixed_shape_of(value) or ())) > 0:
            names.append(value.name or "")
    return names


def first_divergent_node(
    pair: ModelPair, difference: Difference, tolerance: Tolerance
) -> str | None:
    """Name the original's first node whose result differs in the differing row."""
    if difference.row is None:
        return None
    _annotate_for(pair, difference)
    original_values = instrument.computed_values(pair.model)
    names = fitting_names(original_values.values(), _MAX_BYTES // difference.trial.size)
    try:
        feed = join(_to_trace(pair, difference).batch, pair.axes)
        in_batched = _value_reader(pair, pair.batched, names)(feed)
        in_original = _value_reader(pair, pair.original, in_batched)(difference.fed)
    except RebatchError:
        return None
    for name, value in original_values.items():
        node, want = value.producer(), in_original.get(name)
        if node is not None and want is not None and want.dtype == in_batched[name].dtype:
            got = _extract_row(pair, in_batched[name], want.shape, difference)
            if got is not None and not tolerance.gap(name, got, want).is_within:
                return f"{queries.label(node)} ({node.op_type})"
    return None
