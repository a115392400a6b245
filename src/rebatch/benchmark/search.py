"""Find the best batch and the largest that meets a deadline, between and beyond given sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rebatch.results import Point, Recommendation

LARGEST = 1 << 16
_RESOLUTION = 1 / 16
_WORTH_DOUBLING = 1.1
_MAX_TIMINGS = 24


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
        high = min(
            (p for p in points.values() if p.batch > low.batch), key=lambda p: p.batch, default=None
        )
        if high is None:  # latency grows about in proportion, so aim a little past the deadline
            factor = min(16.0, max(1.25, 1.1 * deadline_ms / low.p99_ms))
            return None if low.batch >= LARGEST else min(LARGEST, int(low.batch * factor) + 1)
        if high.batch - low.batch <= max(1, low.batch * _RESOLUTION):
            return None
        return max(low.batch + 1, round((low.batch * high.batch) ** 0.5))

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
    within = largest_meeting()
    recommendation = Recommendation(
        deadline_ms=deadline_ms,
        best=max(
            (p for p in points.values() if p.status == "ok"),
            key=lambda p: p.rows_per_s,
            default=None,
        ),
        within_deadline=within,
        at_search_limit=within is not None and within.batch == max(points),
    )
    return recommendation, sorted(added, key=lambda point: point.batch)
