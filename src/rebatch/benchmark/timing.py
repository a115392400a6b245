"""Time one call until its rate is steady."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from rebatch.results import Timing

Clock = Callable[[], float]
AGREEMENT = 0.10
_WINDOWS = 3
_WINDOW_SECONDS = 0.08
_WARM_UP_SECONDS = 0.03
_SAMPLES_FOR_P99 = 100
_REPEATS = 2


def confirmed(take: Callable[[], Timing], deadline_ms: float) -> Timing:
    """One stall of the machine must not end the search for the deadline, so an unsettled timing
    that misses it by its tail alone gives way to a settled one, whatever that one says."""
    first = take()
    if first.settled or not first.p50_ms <= deadline_ms < first.p99_ms:
        return first
    return next((again for _ in range(_REPEATS) if (again := take()).settled), first)


def measure(
    calls: Sequence[Callable[[], object]],
    rows: int,
    budget: float,
    clock: Clock = time.perf_counter,
) -> Timing:
    """Time `calls` in turn, each on `rows` rows, for at most about `budget` seconds."""
    turn = 0

    def window(seconds: float, fewest: int) -> list[float]:
        nonlocal turn
        durations: list[float] = []
        end = (now := clock()) + seconds
        while now < end or len(durations) < fewest:
            call, turn = calls[turn % len(calls)], turn + 1
            started = clock()
            call()
            durations.append((now := clock()) - started)
        return durations

    # The first call at a size allocates, and the second plans its memory.
    window(_WARM_UP_SECONDS, 2)
    end = clock() + budget
    windows: list[list[float]] = []
    while True:
        length = min(_WINDOW_SECONDS, budget / _WINDOWS)
        if windows:  # long enough that three windows hold a 99th percentile, if the budget allows
            wanted = float(np.median(windows[-1])) * _SAMPLES_FOR_P99 / _WINDOWS * 1.05
            length = max(length, min(wanted, budget / (_WINDOWS + 1)))
        windows.append(window(length, 1))
        rates = [rows * len(w) / sum(w) for w in windows[-_WINDOWS:]]
        spread = max(rates) / min(rates) - 1
        settled = len(windows) >= _WINDOWS and spread <= AGREEMENT
        enough = sum(map(len, windows)) >= _SAMPLES_FOR_P99
        if (settled and enough) or (len(windows) >= _WINDOWS and clock() >= end):
            break
    # Latency is taken over all windows: a deadline is missed in the unsteady ones too.
    milliseconds = np.concatenate(windows) * 1e3
    p50, p95, p99 = np.percentile(milliseconds, [50, 95, 99])
    return Timing(
        rows_per_s=float(
            np.median(rates if settled else [rows * len(w) / sum(w) for w in windows])
        ),
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        samples=len(milliseconds),
        spread=spread,
        settled=settled,
    )
