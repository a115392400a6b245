"""Find the timings that cannot be trusted: those of a busy machine, and those that contradict."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from rebatch.results import Point

_MOST_WAITING = 0.10
_SMALLER_SLOWER = 1.5  # a kernel that suits one size better than another explains less than this
_JITTER_MS = 0.05  # waking a thread can take this long
_IN_TURN_FASTER = 1.2  # two loads of one file differ by less than this
_STALL_FACTOR = 5
_STALL_MS = 1.0


class Doubt(NamedTuple):
    batch: int  # the size to time again
    reason: str


class Timed(Protocol):
    @property
    def waiting(self) -> float: ...


def busy(timing: Timed) -> bool:
    return timing.waiting > _MOST_WAITING


def busy_reason(timing: Timed, what: str) -> str:
    return f"the machine was busy, and {what} waited for a CPU {timing.waiting:.0%} of the time"


def among(
    points: Sequence[Point], deadline_ms: float, alone: Mapping[str, Sequence[Point]]
) -> list[Doubt]:
    """The doubts about a benchmark's points, with the most telling first.

    If the points are of several models in turn, `alone` has each model's own points by its name.
    """
    timed = sorted((p for p in points if p.status == "ok"), key=lambda p: p.batch)
    disturbed = sorted(filter(busy, timed), key=lambda p: -p.waiting)
    return [
        *(Doubt(p.batch, busy_reason(p, f"batch {p.batch:,}")) for p in disturbed),
        *_out_of_order(timed, deadline_ms),
        *_stalled(timed, deadline_ms),
        *(doubt for name, own in alone.items() for doubt in faster_in_turn(timed, name, own)),
    ]


def faster_in_turn(in_turn: Sequence[Point], name: str, alone: Sequence[Point]) -> Iterator[Doubt]:
    """Several models in turn cannot be faster than one of them, at that batch or at its best."""
    for point in in_turn:
        rates = {p.batch: p.rows_per_s for p in alone if p.threads == point.threads}
        own = rates.get(point.batch) or max(rates.values(), default=0.0)
        if own and point.rows_per_s > _IN_TURN_FASTER * own:
            yield Doubt(
                point.batch,
                f"the models in turn reached {point.rows_per_s:,.0f} rows/s at batch "
                f"{point.batch:,}, and {name} alone only {own:,.0f}",
            )


def _out_of_order(ascending: Sequence[Point], deadline_ms: float) -> Iterator[Doubt]:
    for small, large in itertools.combinations(ascending, 2):
        compared = [("p50", small.p50_ms, large.p50_ms)]
        if large.p99_ms <= deadline_ms < small.p99_ms:
            compared.append(("p99", small.p99_ms, large.p99_ms))
        for percentile, slow, fast in compared:
            if slow > _SMALLER_SLOWER * fast + _JITTER_MS:
                reason = (
                    f"batch {small.batch:,} took longer than batch {large.batch:,} "
                    f"({percentile} {slow:.3g} ms against {fast:.3g} ms)"
                )
                yield Doubt(small.batch, reason)


def _stalled(points: Sequence[Point], deadline_ms: float) -> Iterator[Doubt]:
    for point in points:
        stall = max(_STALL_FACTOR * point.p50_ms, point.p50_ms + _STALL_MS)
        if point.p50_ms <= deadline_ms and point.p99_ms > max(deadline_ms, stall):
            yield Doubt(
                point.batch,
                f"batch {point.batch:,} missed the deadline only through stalls "
                f"(p50 {point.p50_ms:.3g} ms, p99 {point.p99_ms:.3g} ms)",
            )
