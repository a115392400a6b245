"""Recommend batch sizes from timings that hold up, or say why the advice is unreliable."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from rebatch.benchmark import doubts, search
from rebatch.results import Point, Recommendation

_ROUNDS = 3
_BUSY_REPEATS = 4  # after this many, the machine is taken to stay busy


def advise(
    known: Iterable[Point],
    time_batch: Callable[[int], Point],
    deadline_ms: float,
    alone: Mapping[str, Sequence[Point]],
) -> tuple[Recommendation, dict[int, Point]]:
    """Search, time the doubtful points again, and go on searching from their new timings.

    Returns the recommendation, and the timing that stands for each batch size.
    """
    points = {point.batch: point for point in known}
    rounds, patience = _ROUNDS, _BUSY_REPEATS
    while True:
        recommendation, added = search.recommend(points.values(), time_batch, deadline_ms)
        points |= {point.batch: point for point in added}
        found = doubts.among(list(points.values()), deadline_ms, alone)
        if not (found and rounds and patience):
            recommendation.unreliable = found[0].reason if found else None
            return recommendation, points
        rounds -= 1
        for batch in dict.fromkeys(doubt.batch for doubt in found):
            again = time_batch(batch)
            # Only the disturbance decides which timing stands, so a lucky one is not preferred.
            if not doubts.busy(again) or again.waiting < points[batch].waiting:
                points[batch] = again
            if not (patience := patience - doubts.busy(again)):
                break
