"""Time several sides in turns. Every ratio of speeds that rebatch reports comes from here.

A ratio is taken within each round, so a change in the machine's speed affects both sides alike.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import psutil

from rebatch.benchmark import contention, doubts
from rebatch.benchmark.timing import AGREEMENT, Clock, summarise
from rebatch.results import Timing
from rebatch.runtime.faults import OutOfMemoryError

Key = TypeVar("Key")
MOST_HELD_BYTES = 1 << 29  # sides that take more than this together are loaded anew for each turn
_FEWEST_ROUNDS, _SETTLED_ROUNDS = 4, 8
_ATTEMPTS = 3
_STEADY = AGREEMENT / 2
_LEAST_PART = 1 / 3  # of the time, since a side can stay slow for a while before it settles
_SHORTEST_TURN, _LONGEST_TURN = 0.01, 0.25
_SLOW_CALL = 0.25  # what the side before left in the caches is nothing to such a call


class Side(NamedTuple):
    calls: Sequence[Callable[[], object]]  # made one after another, and then again from the first
    rows: int  # in each call


@dataclass(frozen=True)
class Comparison(Generic[Key]):
    """The rounds that count, which are the later ones."""

    rates: Mapping[Key, Sequence[float]]  # each side's rows per second in each round
    durations: Mapping[Key, Sequence[float]]  # of its calls in those rounds
    waiting: float = 0.0

    def ratio(self, side: Key, over: Key) -> float:
        """How many times as fast `side` is."""
        return float(np.median(self._ratios(side, over)))

    def is_faster(self, side: Key, over: Key, margin: float) -> bool:
        """Whether the ratio is above `margin`, and `side` won three rounds of four."""
        usually = np.quantile(self._ratios(side, over), 1 / 4, method="lower") > 1
        return bool(usually) and self.ratio(side, over) > margin

    def timing(self, side: Key) -> Timing:
        rates = self.rates[side]
        return summarise(rates, self.durations[side], _drift(rates), self.waiting)

    def doubt(self, over: Key, what: str) -> str | None:
        """Why the ratios to the side `over` cannot be trusted. `what` names the comparison."""
        if doubts.busy(self):
            return doubts.busy_reason(self, what)
        drift = max(_drift(self._ratios(side, over)) for side in self.rates)
        if drift > AGREEMENT:
            return f"{what} did not settle, and a ratio still moved by {drift:.0%}"
        return None

    def _ratios(self, side: Key, over: Key) -> list[float]:
        return [a / b for a, b in zip(self.rates[side], self.rates[over], strict=True)]


def _drift(values: Sequence[float]) -> float:
    """How far the later half lies from the earlier one. A single stall moves neither."""
    half = len(values) // 2
    low, high = sorted([np.median(values[:half]), np.median(values[half:])])
    return float(high / low - 1)


def compare(
    sides: Mapping[Key, Callable[[], Side]], seconds: float, clock: Clock = time.perf_counter
) -> Comparison[Key]:
    """Load the sides and let them take turns until all have settled, or for about `seconds`.

    A comparison that is in doubt is made again with twice the time, since more rounds steady its
    medians. If all attempts are in doubt, the least disturbed one stands.
    """
    turns, doubted = _Turns(sides, clock), []
    for attempt in range(_ATTEMPTS):
        found = turns.until_settled(seconds * 2**attempt)
        if not found.doubt(next(iter(sides)), ""):
            return found
        doubted.append(found)
    return min(doubted, key=lambda each: each.waiting)


class _Turns(Generic[Key]):
    def __init__(self, sides: Mapping[Key, Callable[[], Side]], clock: Clock) -> None:
        self._sides, self._clock = sides, clock
        self._held: dict[Key, Iterator[Callable[[], object]]] = {}
        self._rows: dict[Key, int] = {}
        self._call_seconds: dict[Key, float] = {}
        self._memory_before, self._may_hold = _resident_bytes(), True
        self._counted = contention.Reading(0)

    def until_settled(self, seconds: float) -> Comparison[Key]:
        shortest = min(_SHORTEST_TURN, seconds / len(self._sides) / _SETTLED_ROUNDS)
        self._counted = contention.Reading(0)
        rounds: list[dict[Key, list[float]]] = []
        order, started = list(self._sides), self._clock()
        while True:
            for _ in range(2):  # there and back, so that no side is always the later one
                slowest = max(self._call_seconds.values(), default=0.0)
                length = min(_LONGEST_TURN, max(shortest, slowest / 4))
                rounds.append({key: self._turn(key, length) for key in order})
                order.reverse()
            found = self._comparison(rounds[-max(_SETTLED_ROUNDS, len(rounds) // 4 * 2) :])
            spent = self._clock() - started
            if len(rounds) >= _FEWEST_ROUNDS and spent >= seconds:
                return found
            is_enough = len(rounds) >= _SETTLED_ROUNDS and spent >= seconds * _LEAST_PART
            if is_enough and max(map(_drift, found.rates.values())) <= _STEADY:
                return found

    def _comparison(self, rounds: Sequence[Mapping[Key, list[float]]]) -> Comparison[Key]:
        turns = {key: [each[key] for each in rounds] for key in self._sides}
        return Comparison(
            {key: [self._rows[key] * len(t) / sum(t) for t in turns[key]] for key in turns},
            {key: list(itertools.chain(*turns[key])) for key in turns},
            contention.waiting_fraction(contention.Reading(0), self._counted),
        )

    def _turn(self, key: Key, length: float) -> list[float]:
        try:
            durations = self._timed(key, length)
        except (OutOfMemoryError, MemoryError):
            if not self._held.keys() - {key}:
                raise
            durations = []
        if not durations or _resident_bytes() - self._memory_before > MOST_HELD_BYTES:
            self._may_hold = False
        if not self._may_hold:
            self._held.clear()
        return durations or self._turn(key, length)

    def _timed(self, key: Key, length: float) -> list[float]:
        if key not in self._held:
            side = self._sides[key]()
            self._held[key], self._rows[key] = itertools.cycle(side.calls), side.rows
            self._run(key, length)
        elif self._call_seconds[key] < _SLOW_CALL:
            # The side before has taken the caches, and its threads may still be spinning.
            self._run(key, length / 4)
        # The counters of a side's threads end with it, so they are read for each turn.
        before = contention.read()
        durations = self._run(key, length)
        counters = zip(self._counted, before, contention.read(), strict=True)
        self._counted = contention.Reading(*(had + late - early for had, early, late in counters))
        self._call_seconds[key] = min(durations)
        return durations

    def _run(self, key: Key, seconds: float) -> list[float]:
        calls, clock = self._held[key], self._clock
        durations: list[float] = []
        end = clock() + seconds
        while not durations or clock() < end:
            call, started = next(calls), clock()
            call()
            durations.append(clock() - started)
        return durations


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
