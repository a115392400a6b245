"""Time one call until its rate is steady."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from rebatch.benchmark import contention
from rebatch.results import Timing

Clock = Callable[[], float]
Key = TypeVar("Key")
AGREEMENT = 0.10
_WINDOWS = 3
_WINDOW_SECONDS = 0.03
_WARM_UP_SECONDS = 0.02
_SAMPLES_FOR_P99 = 100
_REPEATS = 2
_STALL_FACTOR = 2
_LATE_CALLS = 2  # the 99th percentile of 100 calls is the second slowest
_FEWEST_WHEN_LATE = 3


def _duration(call: Callable[[], object], clock: Clock) -> float:
    started = clock()
    call()
    return clock() - started


def best_times(
    calls: Mapping[Key, Callable[[], object]],
    rounds: int,
    seconds: float = 0.0,
    clock: Clock = time.perf_counter,
) -> dict[Key, float]:
    """Each call's shortest duration in seconds, which a busy machine disturbs least.

    The calls take turns, so that a drift in the machine's speed affects all alike. They do so for
    at least `rounds` rounds, and until `seconds` have passed.
    """
    best = dict.fromkeys(calls, math.inf)
    end = clock() + seconds
    while rounds > 0 or clock() < end:
        rounds -= 1
        for key, call in calls.items():
            best[key] = min(best[key], _duration(call, clock))
    return best


def confirmed(take: Callable[[], Timing], deadline_ms: float) -> Timing:
    """Take a timing, and repeat it if a stall of the machine may have made it miss the deadline.

    That is so if its rate did not settle and only its slowest calls were late, by far. The first
    repeat that settles replaces it, whether it is better or worse.
    """
    first = take()
    stalled = first.p99_ms > _STALL_FACTOR * first.p50_ms
    if first.settled or not (stalled and first.p50_ms <= deadline_ms < first.p99_ms):
        return first
    return next((again for _ in range(_REPEATS) if (again := take()).settled), first)


def measure(
    calls: Sequence[Callable[[], object]],
    rows: int,
    budget: float,
    clock: Clock = time.perf_counter,
    give_up_ms: float = math.inf,
) -> Timing:
    """Time `calls` one after another, each on `rows` rows, for at most about `budget` seconds.

    Once the 99th percentile is beyond `give_up_ms`, only the rate is still wanted, which takes
    fewer calls.
    """
    turn = late = 0

    def missed() -> bool:
        return late >= _LATE_CALLS + turn // _SAMPLES_FOR_P99

    def window(shortest: float, longest: float, fewest: int) -> list[float]:
        """Ends after `shortest` seconds if three like it hold a 99th percentile."""
        nonlocal turn, late
        durations: list[float] = []
        start = clock()
        while (spent := clock() - start) < longest or len(durations) < fewest:
            wanted = _FEWEST_WHEN_LATE if missed() else _SAMPLES_FOR_P99 / _WINDOWS
            if spent >= shortest and len(durations) >= wanted:
                break
            durations.append(_duration(calls[turn % len(calls)], clock))
            turn += 1
            late += durations[-1] * 1e3 > give_up_ms
        return durations

    # The first call at a size allocates, and the second plans its memory.
    warm_up = min(_WARM_UP_SECONDS, budget)
    window(warm_up, warm_up, 2)
    turn = late = 0
    before = contention.read()
    end = clock() + budget
    windows: list[list[float]] = []
    while True:
        windows.append(window(_WINDOW_SECONDS, budget / _WINDOWS, 1))
        rates = [rows * len(w) / sum(w) for w in windows[-_WINDOWS:]]
        spread = max(rates) / min(rates) - 1
        settled = len(windows) >= _WINDOWS and spread <= AGREEMENT
        enough = turn >= _SAMPLES_FOR_P99 or missed()
        over = clock() >= end or (missed() and len(windows) >= 2 * _WINDOWS)
        if (settled and enough) or (len(windows) >= _WINDOWS and over):
            break
    waiting = contention.waiting_fraction(before, contention.read())
    if not settled:
        rates = [rows * len(w) / sum(w) for w in windows]
    # Latency is taken over all windows: a deadline is missed in the unsteady ones too.
    return summarise(rates, list(itertools.chain(*windows)), spread, waiting)


def summarise(
    rates: Sequence[float], durations: Sequence[float], spread: float, waiting: float
) -> Timing:
    """`rates` are in rows per second, and `durations` are the seconds of single calls."""
    p50, p95, p99 = np.percentile(durations, [50, 95, 99]) * 1e3
    return Timing(
        rows_per_s=float(np.median(rates)),
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        samples=len(durations),
        spread=spread,
        settled=spread <= AGREEMENT,
        waiting=waiting,
    )
