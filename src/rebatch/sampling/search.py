"""The order in which input sizes are tried, and how long the search for them goes on.

Time and memory are estimated from shapes, so the search is the same on every machine.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from rebatch.graph import queries
from rebatch.graph.shapes import Shape
from rebatch.sampling import landmarks, sizes
from rebatch.sampling.analysis import Analysis
from rebatch.sampling.conflicts import Conflict, inputs_of
from rebatch.sampling.sizes import Dimension, Shapes

# The limits while no row has run, and those for finding better rows than the ones in hand.
_SECONDS, _SECONDS_FOR_BETTER = 15.0, 4.0
_PEAK_BYTES, _PEAK_BYTES_FOR_BETTER = 1 << 30, 192 << 20
_ANALYSIS_SECONDS_PER_NODE = 1e-4
_TINY = 3
_MAX_STEPS = 4  # towards one solution, since strides make a size only roughly linear
_MAX_SIZE = 1 << 20


class _SpentError(Exception):
    """The search has used up its time."""


class SizeSearch:
    """Yields shapes to try. The caller reports with `ran` what came of each."""

    def __init__(self, analysis: Analysis, declared: Mapping[str, Shape]) -> None:
        self._analysis, self._declared = analysis, declared
        self._groups = sizes.groups(declared)
        nodes = len(list(queries.nested(analysis.graph)))
        self._analysis_seconds = nodes * _ANALYSIS_SECONDS_PER_NODE
        self._seconds_left, self._peak_bytes = _SECONDS, _PEAK_BYTES
        self._seen: list[Shapes] = []
        self._accepted: list[Shapes] = []

    def ran(self, shapes: Shapes, seconds: float, accepted: bool) -> None:
        self._seconds_left -= seconds
        if accepted and not self._accepted:
            self._seconds_left, self._peak_bytes = _SECONDS_FOR_BETTER, _PEAK_BYTES_FOR_BETTER
        if accepted:
            self._accepted.append(shapes)

    def __iter__(self) -> Iterator[Shapes]:
        with contextlib.suppress(_SpentError):
            for shapes in self._candidates():
                if not self._seen or (shapes not in self._seen and self._is_affordable(shapes)):
                    self._seen.append(shapes)
                    yield shapes

    def _candidates(self) -> Iterator[Shapes]:
        """The usual sizes, then those that solve the graph's arithmetic, then its constants."""
        usual = list(sizes.candidates(self._declared))
        # A tiny size may run only because an axis of size 1 broadcasts, so it comes later.
        tiny = [shapes for shapes in usual[1:] if self._longest(shapes) <= _TINY]
        needs_solving = True  # until usual sizes turn out to run as they are
        for shapes in (shapes for shapes in usual if shapes not in tiny):
            yield shapes
            needs_solving &= shapes not in self._accepted
            # If the graph states no size at the first try, it will state none later.
            if needs_solving and (self._accepted or shapes is usual[0]):
                yield from self._resolved(shapes, additive=True)
        for shapes in usual[:4]:
            if not self._accepted:
                yield from self._resolved(shapes, additive=False)
        yield from tiny
        for size in landmarks.sizes(self._analysis.graph):
            for group in self._groups if not self._accepted else ():
                yield sizes.with_size(usual[0], group, size)

    def _longest(self, shapes: Shapes) -> int:
        return max((shapes[x][axis] for group in self._groups for x, axis in group), default=0)

    def _resolved(self, shapes: Shapes, additive: bool) -> Iterator[Shapes]:
        """Mend one conflict after another, each by changing one group of open dimensions.

        If `additive`, a size must enter its conflict as a plain term, so that the graph states it.
        """
        while (conflict := self._conflict_at(shapes)) is not None:
            feeding = inputs_of(conflict.node)
            # Later inputs come first, since a cache or a mask usually follows its data.
            suspects = [g for g in reversed(self._groups) if any(x in feeding for x, _ in g)]
            tries = (self._solved(shapes, group, conflict, additive) for group in suspects)
            if (better := next(filter(None, tries), None)) is None:
                return
            shapes = better
        yield shapes

    def _solved(
        self, shapes: Shapes, group: list[Dimension], conflict: Conflict, additive: bool
    ) -> Shapes | None:
        """Find the size of one group at which the gap closes, by the secant method."""
        name, axis = group[0]
        before, gap = shapes[name][axis], conflict.gap
        size = before + abs(gap) if additive else 2 * before
        for _ in range(2 if additive else _MAX_STEPS):
            found = self._conflict_at(tried := sizes.with_size(shapes, group, size))
            if found is None or found.place > conflict.place:
                return tried
            if found.place < conflict.place or found.gap == gap:
                return None
            slope = (found.gap - gap) / (size - before)
            before, gap, size = size, found.gap, size - round(found.gap / slope)
            if size == before or not 0 < size <= _MAX_SIZE or (additive and abs(slope) != 1):
                return None
        return None

    def _conflict_at(self, shapes: Shapes) -> Conflict | None:
        self._pay_for_analysis()
        return self._analysis.conflict(shapes)

    def _is_affordable(self, shapes: Shapes) -> bool:
        self._pay_for_analysis()
        return self._analysis.costs(shapes).most.peak_bytes <= self._peak_bytes

    def _pay_for_analysis(self) -> None:
        if self._seconds_left < 0:
            raise _SpentError
        self._seconds_left -= self._analysis_seconds
