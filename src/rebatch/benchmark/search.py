"""Find the best batch and the largest that meets a deadline, between and beyond given sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from rebatch.benchmark import doubts
from rebatch.results import Point, Recommendation

LARGEST = 1 << 16
_FINEST, _COARSEST = 1 / 16, 1 / 5
_WORTH_DOUBLING = 1.1
_MAX_TIMINGS = 24
_LONGEST_STEP = 128.0
_OVERSHOOT = 1.4
_ROUNDS = 3  # of timing the doubtful points again
_BUSY_REPEATS = 4  # after this many, the machine is taken to stay busy


def _resolution(point: Point) -> float:
    """The farther p99 lies from p50, the more it is chance, which a finer search would chase."""
    scatter = point.p99_ms / point.p50_ms - 1 if point.p50_ms else 0.0
    return min(_COARSEST, max(_FINEST, scatter))


def _beyond(low: Point, deadline_ms: float) -> int:
    """Latency grows about in proportion. Aim well past the deadline, as a miss shows quickly."""
    factor = min(_LONGEST_STEP, _OVERSHOOT * deadline_ms / low.p99_ms)
    return min(LARGEST, int(low.batch * factor) + 1)


def _between(low: Point, high: Point, deadline_ms: float) -> int | None:
    """The next size between one that meets the deadline and one that does not, if any is needed."""
    resolution = _resolution(low)
    step = max(1, int(low.batch * resolution))
    if high.batch - low.batch <= step:
        return None
    middle = max(low.batch + 1, round((low.batch * high.batch) ** 0.5))
    if high.status != "ok":
        return middle
    # A straight line between the two aims too low if the larger one stalled or left the cache.
    proportional = low.batch * deadline_ms / low.p99_ms
    fraction = (deadline_ms - low.p99_ms) / (high.p99_ms - low.p99_ms)
    on_line = low.batch + fraction * (high.batch - low.batch)
    if max(proportional, on_line) < low.batch + step:
        return None
    aim = on_line if fraction > 1 / 4 or proportional < on_line else middle
    return max(low.batch + step, min(high.batch - step, int(aim * (1 - resolution / 2))))


def recommend(
    known: Iterable[Point], time_batch: Callable[[int], Point], deadline_ms: float
) -> tuple[Recommendation, list[Point]]:
    """Return the recommendation, and the further points that were timed to find it."""
    points = {point.batch: point for point in known}
    added: list[Point] = []

    def meets(point: Point) -> bool:
        return point.status == "ok" and point.p99_ms <= deadline_ms

    def largest_meeting() -> Point | None:
        return max(filter(meets, points.values()), key=lambda point: point.batch, default=None)

    def next_for_deadline() -> int | None:
        low = largest_meeting()
        if low is None:
            return None if 1 in points else 1
        larger = [batch for batch in points if batch > low.batch]
        if not larger:
            return None if low.batch >= LARGEST else _beyond(low, deadline_ms)
        return _between(low, points[min(larger)], deadline_ms)

    def next_for_throughput() -> int | None:
        usable = sorted((p for p in points.values() if p.status == "ok"), key=lambda p: p.batch)
        if not usable or usable[-1].batch < max(points) or usable[-1].batch >= LARGEST:
            return None
        smaller = [p.rows_per_s for p in usable if p.batch * 2 <= usable[-1].batch]
        grows = usable[-1].rows_per_s > _WORTH_DOUBLING * max(smaller, default=0)
        return min(LARGEST, usable[-1].batch * 2) if grows else None

    while len(added) < _MAX_TIMINGS and (batch := next_for_deadline() or next_for_throughput()):
        points[batch] = time_batch(batch)
        added.append(points[batch])
    within, fitting = largest_meeting(), [p for p in points.values() if p.status == "ok"]
    recommendation = Recommendation(
        deadline_ms=deadline_ms,
        best=max(fitting, key=lambda p: p.rows_per_s, default=None),
        within_deadline=within,
        at_search_limit=within is not None and within.batch == max(points),
    )
    return recommendation, sorted(added, key=lambda point: point.batch)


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
        recommendation, added = recommend(points.values(), time_batch, deadline_ms)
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
            if doubts.busy(again):
                patience -= 1
            if not patience:
                break
