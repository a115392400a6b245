"""Measure which conditions of the original the planned rows meet, and add rows for the others."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rebatch.graph import queries
from rebatch.results import Unreached
from rebatch.runtime.arrays import Row
from rebatch.runtime.faults import OutOfMemoryError, RunError
from rebatch.sampling.hazards import find_hazards
from rebatch.sampling.space import RowSpace
from rebatch.verification.case import Case
from rebatch.verification.checks.extremes import runnable
from rebatch.verification.effort import rows_to_keep
from rebatch.verification.probes.conditions import find_conditions
from rebatch.verification.probes.gauge import Gauge, Reading
from rebatch.verification.probes.search import Search
from rebatch.verification.trials import Sample, Trial

# The first reading of rows and the search may each run the model for this long at the original's
# speed, within these counts of runs.
_SECONDS, _MIN_RUNS, _MAX_RUNS = 0.15, 32, 2048
_MAX_RUNS_PER_CONDITION = 600
_MIN_READINGS = 16
_NAMED_IN_NOTE = 6
_DEEP_ROWS = 5


def trials(case: Case) -> list[Trial]:
    """Search for rows that meet the conditions which no ordinary row does.

    A saturated or NaN result can hide what a condition does, so extreme rows do not count as
    starts. They do count as having reached it.
    """
    pair = case.pair
    pair.sampler.annotate(case.main.scenario.shapes)
    if not find_conditions(pair.model):
        return []
    case.make_room()
    try:
        survey = _Survey(case)
    except (RunError, OutOfMemoryError) as error:
        case.note(f"Which branches and limits the rows reach was not measured: {error}")
        return []
    # The pools take turns, so that the first rows are of all kinds.
    in_turns = itertools.chain(*itertools.zip_longest(*(pool.samples for pool in case.pools)))
    rows = (sample[0] for sample in in_turns if sample is not None)
    survey.read_starts(rows)
    found = [] if pair.sampler.recorded_rows else survey.search()
    survey.read_until_met(itertools.chain(case.other_rows, rows), found)
    survey.gauge.close()
    accepted = functools.partial(_accepted, case, survey, {})
    planned = [trial for group in found for trial in _batches(accepted(group), pair.one_row)]
    # Under a budget, the rows that meet a condition are judged together, as a kind.
    for purpose, readings in survey.deep_inside() if pair.settings.has_budget else ():
        if samples := accepted(readings):
            planned += case.as_run(Trial.of(purpose, samples))
    case.result.unreached = survey.unreached()
    case.note(_note(case.result.unreached))
    return runnable(case, planned)


def _accepted(
    case: Case, survey: _Survey, done: dict[int, Sample], readings: Sequence[Reading]
) -> list[Sample]:
    """The gauge computes no outputs, so the original may still reject a row that it accepted."""
    most = max(rows_to_keep(case.main.scenario.cost), _DEEP_ROWS)
    for reading in readings:
        with contextlib.suppress(RunError, OutOfMemoryError):
            if id(reading.row) not in done and len(done) < most:
                done[id(reading.row)] = reading.row, case.original().run(reading.row)
                survey.count(reading)
    return [done[id(reading.row)] for reading in readings if id(reading.row) in done]


def _batches(samples: Sequence[Sample], one_row: bool) -> list[Trial]:
    """Each row alone, and all together, since a batch may take a shortcut if its rows agree."""
    batches = [[sample] for sample in samples]
    if not one_row and len(samples) > 1:
        batches += [list(samples), list(samples[1:])]
    return [Trial.of("on rows found for a branch or limit", batch) for batch in batches]


def _note(unreached: Sequence[Unreached]) -> str:
    if not unreached:
        return ""
    named = [f"the {u.outcome} of {u.operator} {u.node!r}" for u in unreached[:_NAMED_IN_NOTE]]
    more = f", and {len(unreached) - len(named):,} more" if len(unreached) > len(named) else ""
    return (
        f"No row reached {', '.join(named)}{more}, so a fault there would pass. If real rows get "
        "there, give some with `--inputs rows.npz`."
    )


class _Survey:
    """Keeps, for each condition, whether it was met and the rows from which a search can start."""

    def __init__(self, case: Case) -> None:
        pair, scenarios = case.pair, [pool.scenario for pool in case.pools]
        self.gauge, self._scenarios = Gauge(pair), scenarios
        self._hazards = find_hazards(pair.model.graph)
        self._rng = np.random.default_rng([pair.settings.seed, len(self.gauge.conditions)])
        self._ran, self._met = np.zeros((2, len(self.gauge.conditions)), bool)
        # The readings of ordinary and found rows, by the position of their scenario.
        self._readings: dict[int, list[Reading]] = {}
        self._spaces: dict[int, RowSpace] = {}
        effort = case.effort.at_least_usual()
        self._runs_left = effort.runs(scenarios[0].cost, _SECONDS, _MAX_RUNS, _MIN_RUNS)

    def count(self, reading: Reading) -> None:
        """Record what a row does that is compared."""
        self._ran |= reading.ran
        self._met |= reading.met

    def unreached(self) -> list[Unreached]:
        """A node inside a branch that no row took is covered by that branch's entry."""
        return [
            Unreached(node=queries.label(c.node), operator=c.node.op_type, outcome=c.outcome)
            for c in itertools.compress(self.gauge.conditions, self._ran & ~self._met)
            if c.is_reported
        ]

    def read_starts(self, rows: Iterator[Row]) -> None:
        """Take rows until they have met every condition, or as many as are affordable."""
        for number, row in enumerate(itertools.islice(rows, self._runs_left)):
            if (reading := self.gauge.read(row)) is not None:
                self.count(reading)
                if (position := self._scenario_of(row)) is not None:
                    self._readings.setdefault(position, []).append(reading)
            if number >= _MIN_READINGS and self._met.all():
                break

    def read_until_met(self, rows: Iterable[Row], found: Iterable[Sequence[Reading]]) -> None:
        """Read further rows for as long as a condition would be reported as unreached."""
        is_open = np.array([c.is_reported for c in self.gauge.conditions]) & ~self._met
        for reading in itertools.chain.from_iterable(found):
            is_open &= ~reading.met
        for row in rows:
            if not is_open.any():
                break
            if (further := self.gauge.read(row)) is not None:
                self.count(further)
                is_open &= ~further.met

    def search(self) -> list[list[Reading]]:
        """Return groups of new rows, each of which can form a batch.

        Conditions that no row met come first, and the remaining runs go to the boundaries of the
        others. A row that enters a branch is a start for the conditions inside it, which follow.
        """
        positions = range(len(self.gauge.conditions))
        is_met = [any(r.met[k] for rs in self._readings.values() for r in rs) for k in positions]
        unmet = [k for k in positions if not is_met[k]]
        groups = [
            self._meet(k, min(self._runs_left * 2 // (len(unmet) - done + 1), self._runs_left))
            for done, k in enumerate(unmet)
        ]
        for k in itertools.compress(positions, is_met):
            # Ordinary rows already show a limit that they exceed, and the two sides of a boolean
            # have one boundary.
            if self._runs_left > 0 and self.gauge.conditions[k].side == "true" and is_met[k + 1]:
                groups.append(self._at_boundary(k) or self._at_boundary(k + 1))
        return [group for group in groups if group]

    def deep_inside(self) -> Iterator[tuple[str, list[Reading]]]:
        """For each condition that only some rows meet, those that are furthest inside it."""
        for k, condition in enumerate(self.gauge.conditions):
            for readings in self._readings.values():
                inside = sorted((r for r in readings if r.met[k]), key=lambda r: -r.margin[k])
                if 0 < len(inside) < len(readings):
                    node = f"{condition.node.op_type} {queries.label(condition.node)!r}"
                    purpose = f"on rows that reach the {condition.outcome} of {node}"
                    yield purpose, inside[:_DEEP_ROWS]
                    break

    def _meet(self, k: int, runs: int) -> list[Reading]:
        starts = [(r, p) for p, readings in self._readings.items() for r in readings if r.ran[k]]
        if starts and not any(reading.met[k] for reading, _ in starts):
            start, position = max(starts, key=lambda pair: pair[0].margin[k])
            tried = self._search(k, position).approach(start)
            allowed = itertools.islice(tried, np.clip(runs, 0, _MAX_RUNS_PER_CONDITION))
            if (found := next((r for r in allowed if r and r.met[k]), None)) is None:
                return []
            self._readings[position].append(found)
        return self._at_boundary(k)

    def _at_boundary(self, k: int) -> list[Reading]:
        """Rows around the boundary between one that meets a condition and one that does not."""
        for position, readings in self._readings.items():
            inside = next((r for r in readings if r.met[k]), None)
            if inside and (others := [r for r in readings if r.ran[k] and not r.met[k]]):
                outside = max(others, key=lambda reading: reading.margin[k])
                rows = self._search(k, position).around_boundary(outside, inside)
                found = [*filter(None, map(self._read, rows)), inside]
                readings += found
                return found
        return []

    def _search(self, k: int, position: int) -> Search:
        if position not in self._spaces:
            rows = [reading.row for reading in self._readings[position]]
            self._spaces[position] = RowSpace(self._scenarios[position], rows, self._hazards)
        return Search(self._read, self._spaces[position], k, self._rng)

    def _read(self, row: Row) -> Reading | None:
        self._runs_left -= 1
        return self.gauge.read(row)

    def _scenario_of(self, row: Row) -> int | None:
        """None for a row with sizes of its own, such as a cache that has grown in a rollout."""
        for position, scenario in enumerate(self._scenarios):
            if all(row[x.name].shape == x.shape for x in scenario.inputs) and all(
                row[name] is value for name, value in scenario.shared.items()
            ):
                return position
        return None
