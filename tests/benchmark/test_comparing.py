"""Ratios from sides that take turns. The clock, the calls and the counters are made up."""

import itertools
import weakref

import pytest

from rebatch.benchmark import comparing, contention
from rebatch.benchmark.comparing import Comparison, Side, compare
from rebatch.runtime.faults import OutOfMemoryError


class Machine:
    def __init__(self):
        self.now, self.loaded, self.most_loaded, self.loads = 0.0, weakref.WeakSet(), 0, 0

    def side(self, seconds, room=9):
        """A call takes `seconds(now)`."""

        def load():
            if len(self.loaded) >= room:
                raise OutOfMemoryError("No room.")

            def call():
                self.now += seconds(self.now)

            self.loaded.add(call)
            self.most_loaded, self.loads = max(self.most_loaded, len(self.loaded)), self.loads + 1
            return Side([call], 1)

        return load

    def compare(self, batch, loop, **more):
        sides = {"batch": self.side(batch, **more), "loop": self.side(loop, **more)}
        return compare(sides, 3, lambda: self.now)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(contention, "read", lambda: contention.Reading(0))
    monkeypatch.setattr(comparing, "_resident_bytes", lambda: 0)
    return Machine()


@pytest.mark.parametrize(
    "slowness",
    [lambda t: 1, lambda t: 1 + t, lambda t: 4 / (1 + t), lambda t: 1 + 2 * (t % 0.7 < 0.3)],
    ids=["steady", "slowing down", "speeding up", "in bursts"],
)
def test_the_speed_of_the_machine_does_not_reach_the_ratio(machine, slowness):
    found = machine.compare(lambda t: 0.001 * slowness(t), lambda t: 0.002 * slowness(t))
    assert found.ratio("batch", "loop") == pytest.approx(2, rel=0.01)
    assert found.doubt("loop", "it") is None and machine.loads == 2


@pytest.mark.parametrize("excess", [lambda t: 0.7 * (t < 0.7), lambda t: max(0, 1 - t / 1.5)])
def test_a_loop_that_settles_late_counts_as_it_is_once_settled(machine, excess):
    found = machine.compare(lambda t: 0.002, lambda t: 0.002 * (1 + excess(t)))
    assert found.ratio("batch", "loop") == pytest.approx(1, rel=0.02)
    assert found.timing("loop").rows_per_s == pytest.approx(500, rel=0.02)


def test_a_side_that_never_settles_is_doubted(machine):
    found = machine.compare(lambda t: 0.002, lambda t: 0.01 * 0.75**t)
    assert "it did not settle" in found.doubt("loop", "it") and machine.now < 3.1 * (1 + 2 + 4)


def test_a_busy_machine_is_tried_three_times_and_then_doubted(machine, monkeypatch):
    def read():
        return contention.Reading(machine.now, machine.now / 2, machine.now / 2, 2 * machine.now)

    monkeypatch.setattr(contention, "read", read)
    found = machine.compare(lambda t: 0.001, lambda t: 0.002)
    assert found.doubt("loop", "it").endswith("busy, and it waited for a CPU 50% of the time")
    assert 1 + 2 + 4 <= machine.now < 7.3


def test_large_sides_are_never_loaded_together(machine, monkeypatch):
    sizes = itertools.chain([0], itertools.repeat(1 << 30))
    monkeypatch.setattr(comparing, "_resident_bytes", lambda: next(sizes))
    assert machine.compare(lambda t: 1, lambda t: 2).ratio("batch", "loop") == 2
    assert machine.most_loaded == 1


def test_sides_that_do_not_fit_together_are_loaded_in_turns(machine):
    assert machine.compare(lambda t: 1, lambda t: 2, room=1).ratio("batch", "loop") == 2
    with pytest.raises(OutOfMemoryError):
        machine.compare(lambda t: 1, lambda t: 2, room=0)


@pytest.mark.parametrize(
    ("rates", "holds"), [([1.1] * 8, True), ([1.02] * 8, False), ([0.7, 1.5, 1.4] * 3, False)]
)
def test_a_gain_has_to_be_large_enough_and_show_in_most_rounds(rates, holds):
    found = Comparison({"new": rates, "old": [1.0] * len(rates)}, {})
    assert found.is_faster("new", "old", 1.03) == holds
