"""Read, at each turn of the batched model's loops, the inputs of the original's discontinuities."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from rebatch.errors import RebatchError
from rebatch.graph import instrument, queries
from rebatch.graph.shapes import fixed_shape_of
from rebatch.runtime.arrays import Row
from rebatch.sampling.pair import ModelPair
from rebatch.signature.rows import join
from rebatch.verification.faults import Difference
from rebatch.verification.probes import locate
from rebatch.verification.probes.discontinuities import (
    Discontinuity,
    find_discontinuities,
    followed_nodes,
    outside_loops,
)
from rebatch.verification.probes.loop_trace import LoopTrace, run_traced


def batched_turns(pair: ModelPair, differences: Sequence[Difference]) -> list[Row]:
    """For each difference, return its row of those inputs under the keys of their turns.

    An input is left out if the batched model has no value of that name in a loop, or if its shape
    is unknown.
    """
    found: list[Row] = [{} for _ in differences]
    run_once = set(outside_loops(pair.model))
    if sites := [site for site in find_discontinuities(pair.model) if site.node not in run_once]:
        with contextlib.suppress(RebatchError):
            traced = [locate.to_trace(pair, difference) for difference in differences]
            _read_turns(pair, sites, list(zip(traced, found, strict=True)))
    return found


def _read_turns(
    pair: ModelPair, sites: Sequence[Discontinuity], rows: Sequence[tuple[Difference, Row]]
) -> None:
    model = instrument.open_model(pair.batched)
    run_once = set(outside_loops(model))
    uses = {
        value.name: (node, k)
        for node in reversed(followed_nodes(model))
        for k, value in enumerate(node.inputs)
        if value is not None and node not in run_once
    }
    parents = {g: node for node in queries.nested(model.graph) for g in queries.subgraphs(node)}
    traces = [
        LoopTrace(site, *uses[site.input_name], parents, can_override=False)
        for site in sites
        if site.input_name in uses
    ]
    if not traces:
        return
    session = instrument.start_session(model, pair.settings)
    for _, group in itertools.groupby(rows, lambda row: id(row[0].batch)):
        batch = list(group)
        locate.annotate_for(pair, batch[0][0])
        whole = run_traced(session, join(batch[0][0].batch, pair.axes), traces, {})
        for site in (trace.site for trace in traces):
            annotated = site.node.inputs[site.operand]
            if annotated is None or (shape := fixed_shape_of(annotated)) is None:
                continue
            keys = (site.at(turn).key for turn in itertools.count())
            for key in itertools.takewhile(whole.__contains__, keys):
                for difference, values in batch:
                    if (row := locate.extract_row(pair, whole[key], shape, difference)) is not None:
                        values[key] = row.copy()
