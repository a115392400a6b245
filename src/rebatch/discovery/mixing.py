"""Run the original with several entries on an open axis, to see whether it can be the batch."""

from __future__ import annotations

import contextlib
import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rebatch.discovery.original import Original, Sample
from rebatch.discovery.slot_independence import CALLS, ShapeVaries, Slots
from rebatch.errors import ModelError, RebatchError, UsageError
from rebatch.graph import queries
from rebatch.graph.dependence import dependents, depends_on
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import fixed_shape_of
from rebatch.graph.tolerances import is_float
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.faults import RunError
from rebatch.sampling.sampler import Sampler
from rebatch.settings import Axis, ConvertSettings
from rebatch.signature import doubts
from rebatch.signature.doubts import InputAxes
from rebatch.signature.frozen import Place
from rebatch.signature.interface import Interface
from rebatch.signature.rows import find_axis, join, split

# The first count that is no declared size is used, so that no shapes fit by coincidence.
_COUNTS = (5, 7, 11, 13)
# A dilated filter reaches only distant entries. So many are tried where the graph casts doubt too.
_FAR = 67
# These bound the search for another count, if the original does not run with that one.
_MAX_LENGTHS, _MAX_BYTES = 4, 1 << 26
# A label often stays the same when the scores behind it move, so labels are tested more often.
_CALLS_FOR_LABELS = 16
# One entry and several take different kernels, so a change between them must be this fraction.
_GROSS_CHANGE = 0.1
_EXTREMES = {"ReduceMax", "ReduceMin", "GlobalMaxPool", "MaxPool", "TopK", "ArgMax", "ArgMin"}


class Finding(enum.Enum):
    """Each value completes the sentence "The original ... axis 1 of 'x'"."""

    SEPARATE = "keeps apart the entries on"
    SINGLE = "runs only with one entry on"
    UNKNOWN = "could not be tested here with several entries on"
    SILENT = "does not show that it keeps apart the entries on"
    MIXED = "mixes the entries on"
    UNLIKE = "gives an entry another result when it has another place on"
    SEVERAL = "needs several entries on"

    @property
    def rules_out(self) -> bool:
        """Whether this shows that the axis is not the batch."""
        return self in (Finding.MIXED, Finding.UNLIKE, Finding.SEVERAL)

    @property
    def is_no_evidence(self) -> bool:
        return self in (Finding.UNKNOWN, Finding.SILENT)


class MixingProbe:
    """Tests axes of one original. It is loaded in the runtime only when an axis is in doubt."""

    def __init__(self, original: Path, interface: Interface, settings: ConvertSettings) -> None:
        self.original, self.interface = Original(original, interface, settings), interface
        self.shapes = {
            name: spec.shape
            for name, spec in interface.inputs.items()
            if spec.shape is not None and settings.axes.get(name) != "shared"
        }

    def findings(self, axes: Mapping[str, Axis]) -> list[tuple[InputAxes, Finding]]:
        """What the original does on each group of doubtful axes among the batch axes `axes`."""
        groups = doubts.doubtful_groups(self.shapes, axes)
        if not groups:
            return []
        # A real batch has to grow in all inputs at once, whatever each of them calls it.
        everything = doubts.open_axes(self.shapes, axes)
        together = self._test(everything, axes)
        if together is Finding.SEPARATE or groups == [everything]:
            return [(group, together) for group in groups]
        alone = [(group, self._test(group, axes)) for group in groups]
        has_named_batch = sum(map(len, groups)) < len(everything)
        if has_named_batch or any(finding.rules_out for _, finding in alone):
            return alone
        return [(group, together) for group in groups]

    def keeps_rows_apart(self, axes: Mapping[str, Axis]) -> bool:
        """Whether the open ones among `axes` are a batch, whose rows share not even a scale."""
        if _computes_a_scale(self.original.model.graph):
            return False
        return self._test(doubts.open_axes(self.shapes, axes), axes) is Finding.SEPARATE

    def has_rival_in_front(self, group: InputAxes) -> bool:
        """Whether an earlier axis could be the batch, and no operator has its batch on these."""
        has_rival = doubts.has_rival_in_front(self.shapes, group)
        return has_rival and not self.original.trace(group).required

    def _test(self, group: InputAxes, axes: Mapping[str, Axis]) -> Finding:
        shared = {name for name, axis in axes.items() if axis == "shared"}
        namesakes = doubts.namesakes(self.shapes, group)
        grown = {name: axis for name, axis in namesakes if name not in shared} | group
        axes = {**axes, **grown}
        try:
            session = self.original.session
            try:
                sampler, entries = self._draw(axes, 2 * self._count)
            except ModelError:
                return self._without_single_entries(grown, axes)
            for count in self._counts(grown, entries[0]):
                try:
                    session.run(join(entries[:1] * count, grown))
                except RunError:
                    continue
                if count != self._count:
                    sampler, entries = self._draw(axes, 2 * count)
                return self._compare(sampler, entries, grown, axes)
            return self._without_joined_entries(grown, entries[0])
        except RebatchError:
            return Finding.UNKNOWN

    @cached_property
    def _count(self) -> int:
        specs = [*self.interface.inputs.values(), *self.interface.outputs.values()]
        sizes = {size for spec in specs for size in spec.shape or ()}
        return next((count for count in _COUNTS if count not in sizes), _COUNTS[0])

    def _counts(self, grown: InputAxes, entry: Row) -> Iterator[int]:
        """The numbers of entries to try, until the original runs with one of them.

        A table of positions may be short. Or it may fit one length exactly, and then a single entry
        runs only because it is broadcast to that length.
        """
        trace, size = self.original.trace(grown), sum(entry[name].nbytes for name in grown)
        if trace.contradicted and _FAR * size <= _MAX_BYTES:
            yield _FAR
        yield from (self._count, 2)
        lengths = sorted(n for n in trace.grown_to if n > 2 and n * size <= _MAX_BYTES)
        yield from lengths[:_MAX_LENGTHS]

    def _draw(self, axes: Mapping[str, Axis], count: int) -> tuple[Sampler, list[Row]]:
        """Draw `count` rows that the original accepts. A batch axis has one entry in each."""
        try:
            sampler = self.original.sampler(axes)
        except UsageError:  # the user's rows may have several entries on the axis under test
            sampler = self.original.sampler(axes, inputs={})
        rows = self.original.samples(sampler, count)
        return sampler, [row for row, _ in itertools.islice(itertools.cycle(rows), count)]

    def _without_single_entries(self, grown: InputAxes, axes: Mapping[str, Axis]) -> Finding:
        """No row with one entry runs. See whether a longer one does, as a filter's window needs."""
        _, (row,) = self._draw({**axes, **dict.fromkeys(grown, "new")}, 1)
        is_longer = any(row[name].shape[axis] > 1 for name, axis in grown.items())
        return Finding.SEVERAL if is_longer else Finding.UNKNOWN

    def _without_joined_entries(self, grown: InputAxes, entry: Row) -> Finding:
        """Joined entries do not run. See whether they do with a table of all pairs of entries."""
        square = join([entry] * self._count, grown)
        tied = [
            (name, axis)
            for name in grown
            for axis, size in enumerate(self.shapes[name])
            if doubts.is_doubtful(size) and square[name].shape[axis] == 1
        ]
        for name, axis in tied:
            square[name] = np.repeat(square[name], self._count, axis)
        with contextlib.suppress(RunError):
            if tied and self.original.session.run(square):
                return Finding.MIXED
        return Finding.SINGLE

    def _compare(
        self, sampler: Sampler, entries: list[Row], grown: InputAxes, axes: Mapping[str, Axis]
    ) -> Finding:
        graph, count, run = self.original.model.graph, len(entries) // 2, self.original.session.run
        copies = join(entries[:1] * count, grown)
        one, several = run(entries[0]), run(copies)
        outputs = self._output_axes(one, several, grown, count)
        if outputs is None:
            return Finding.MIXED
        again = run(copies)
        for name in list(outputs):
            if name in self.original.random_outputs or _changed_grossly(several[name], again[name]):
                del outputs[name]
        if not outputs:
            return Finding.SILENT
        same_extremes = _computes_a_scale(graph) and not _pools(graph, sampler, entries[0], copies)
        if not any(is_float(one[name].dtype) for name in outputs):
            entries = self._draw(axes, _CALLS_FOR_LABELS * count)[1]
        elif self.original.can_flip:
            entries = self._draw(axes, CALLS * count)[1]
        feeds = [join(entries[k : k + count], grown) for k in range(0, len(entries), count)]
        calls = [(feed, run(feed)) for feed in feeds]
        varying = self._varying_outputs(calls, count, grown, outputs, same_extremes)
        if isinstance(varying, Finding):
            return varying
        for name, axis in outputs.items():  # a result must not depend on the number of entries
            among_copies = split(several[name], axis, count)[0]
            if is_float(one[name].dtype) and _changed_grossly(one[name], among_copies):
                return Finding.MIXED
        with_entries = {name for name in varying if outputs[name] != "shared"}
        if not varying or (self.has_rival_in_front(grown) and self._has_gaps(grown, with_entries)):
            return Finding.SILENT
        return Finding.SEPARATE

    def _has_gaps(self, grown: InputAxes, shown: set[str]) -> bool:
        """Whether an output that depends on the entries is not `shown` to keep them apart, or an
        input has one value for all of them. A length may then have hidden that they are one row.
        """
        dependent = self.interface.outputs.keys() & self.original.reached_by(grown)
        return not dependent <= shown or any(name not in grown for name in self.shapes)

    def _varying_outputs(
        self,
        calls: Sequence[Sample],
        count: int,
        grown: InputAxes,
        axes: Mapping[str, Axis],
        same_extremes: bool,
    ) -> set[str] | Finding:
        """The outputs that change with the entries, unless those interact or are unlike.

        The outputs have the entries on `axes`.
        """
        feed, result = calls[0]
        inputs = {name: Place(axis, feed[name].ndim) for name, axis in grown.items()}
        outputs: dict[str, Place] = {}
        for name, axis in axes.items():
            if axis != "shared":
                place = Place(0 if axis == "new" else axis, result[name].ndim)
                # An output that is ragged inside a subgraph may not divide into equal parts.
                if all(other[name].shape[place.axis] % count == 0 for _, other in calls):
                    outputs[name] = place
        places = {n: [outputs.get(n)] for n in axes if n in outputs or axes[n] == "shared"}
        slots = Slots(self.original, count, calls)
        try:
            varying = slots.follow(inputs, places, same_extremes)
            if not all(varying.values()):
                return Finding.MIXED
            return Finding.UNLIKE if slots.unlike(inputs, outputs) else set(varying)
        except ShapeVaries:
            return Finding.MIXED

    def _output_axes(
        self, one: Row, copies: Row, grown: InputAxes, count: int
    ) -> dict[str, Axis] | None:
        """Where the entries lie in each output that can be compared.

        This is None if an output grows otherwise than a batch does, as a cache or a table of pairs.
        """
        graph = self.original.model.graph
        sources = [value for value in graph.inputs if value.name in grown]
        reached = {*sources, *dependents(graph, sources)}
        raggedness = Raggedness(sources, [value for value in graph.inputs if value not in sources])
        raggedness.visit(graph)
        axes: dict[str, Axis] = {}
        for value in filter(reached.__contains__, graph.outputs):
            name, cause = value.name or "", raggedness.causes.get(value)
            axis = find_axis(one[name].shape, copies[name].shape, count)
            # The parts of a ragged output cannot be told apart, unless it has only one.
            is_ragged = cause is not None and not queries.subgraphs(cause)
            if axis is None and cause is None:
                return None
            if axis is not None and one[name].size and (not is_ragged or axis == "shared"):
                axes[name] = axis
        return axes


def _changed_grossly(before: Array, after: Array) -> bool:
    if before.shape != after.shape or not is_float(before.dtype):
        return not np.array_equal(before, after)
    before, after = np.nan_to_num(np.array([before, after], np.float64), posinf=0, neginf=0)
    return bool(np.abs(before - after).sum() > _GROSS_CHANGE * np.abs(before).sum())


def _computes_a_scale(graph: ir.Graph) -> bool:
    """Whether the graph quantises a tensor with a scale that it takes from the data."""
    nodes = list(queries.nested(graph))
    extremes = {n.outputs[0] for n in nodes if queries.operator(n) in ("ReduceMax", "ReduceMin")}

    def follows_extremes(values: Sequence[ir.Value | None]) -> bool:
        return bool(extremes) and depends_on(filter(None, values), extremes)

    return any(
        queries.operator(node).startswith("DynamicQuantize")
        or (queries.operator(node) == "QuantizeLinear" and follows_extremes(node.inputs[1:2]))
        or (queries.operator(node) == "Round" and follows_extremes(node.inputs))
        for node in nodes
    )


def _pools(graph: ir.Graph, sampler: Sampler, one: Row, several: Row) -> bool:
    """Whether the graph takes extremes across the entries for more than one scale.

    Copies of entries leave those unchanged too, so they would hide the maximum that a point cloud
    network takes of each feature.
    """
    nodes = [node for node in queries.nested(graph) if queries.operator(node) in _EXTREMES]

    def shapes(row: Row) -> list[list[tuple[int, ...] | None]]:
        sampler.annotate({name: array.shape for name, array in row.items()})
        return [[fixed_shape_of(n.inputs[0]), fixed_shape_of(n.outputs[0])] for n in nodes]

    return bool(nodes) and any(
        source != longer and result is not None and result == same and math.prod(result) > 1
        for (longer, same), (source, result) in zip(shapes(several), shapes(one), strict=True)
    )
