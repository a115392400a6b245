"""Measure which conditions of the original the planned rows meet, and add rows for the others."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rebatch.graph import queries
from rebatch.results import Unreached, Verification
from rebatch.runtime.arrays import Row
from rebatch.runtime.session import OutOfMemoryError, RunError, Session
from rebatch.sampling.hazards import find_hazards
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.sampling.space import RowSpace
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


def plan(
    pair: ModelPair,
    scenarios: Sequence[Scenario],
    ordinary: Sequence[Trial],
    extreme: Sequence[Trial],
    result: Verification,
) -> list[Trial]:
    """Return trials of the rows that the search finds, and record what no compared row meets.

    The search starts from the rows of the `ordinary` trials. It also looks for what only the rows
    of the `extreme` trials meet, because a saturated or NaN result can hide what a condition does.
    """
    if not scenarios or not find_conditions(pair.model):
        return []
    try:
        survey = _Survey(pair, scenarios)
    except (RunError, OutOfMemoryError) as error:
        result.notes.append(f"Which branches and limits the rows reach was not measured: {error}")
        return []
    rows = _compared_rows(ordinary)
    survey.read_starts(rows)
    groups = [] if pair.sampler.recorded_rows else survey.search()
    survey.read_until_met(itertools.chain(_compared_rows(extreme), rows), groups)
    survey.gauge.close()
    trials = []
    for samples in _run_original(pair, groups, survey) if groups else ():
        result.extreme_rows += len(samples)
        trials += _batches(samples, pair.one_row)
    result.unreached = survey.unreached()
    if result.unreached:
        result.notes.append(_note(result.unreached))
    return trials


def _compared_rows(trials: Iterable[Trial]) -> Iterator[Row]:
    """Yield each row once. The trials take turns, so that the first rows are of all kinds."""
    by_trial = (
        [
            row
            for step, results in zip(trial.steps, trial.expected, strict=True)
            for row, result in zip(step, results, strict=True)
            if result is not None
        ]
        for trial in trials
    )
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*by_trial))
    return iter({id(row): row for row in in_turns if row is not None}.values())


def _run_original(
    pair: ModelPair, groups: Iterable[Sequence[Reading]], survey: _Survey
) -> Iterator[list[Sample]]:
    """The gauge computes no outputs, so the original may still reject a row that it accepted."""
    original = Session(pair.original, pair.settings)
    for group in groups:
        samples = []
        for reading in group:
            with contextlib.suppress(RunError, OutOfMemoryError):
                samples.append((reading.row, original.run(reading.row)))
                survey.count(reading)
        yield samples


def _batches(samples: Sequence[Sample], one_row: bool) -> list[Trial]:
    """Each row alone, and all together, since a batch may take a shortcut if its rows agree."""
    batches = [[sample] for sample in samples]
    if not one_row and len(samples) > 1:
        batches += [list(samples), list(samples[1:])]
    return [Trial.of("on rows found for a branch or limit", batch) for batch in batches]


def _note(unreached: Sequence[Unreached]) -> str:
    named = [f"the {u.outcome} of {u.operator} {u.node!r}" for u in unreached[:_NAMED_IN_NOTE]]
    more = f", and {len(unreached) - len(named):,} more" if len(unreached) > len(named) else ""
    return (
        f"No row reached {', '.join(named)}{more}, so a fault there would pass. If real rows get "
        "there, give some with `--inputs rows.npz`."
    )


class _Survey:
    """Keeps, for each condition, whether it was met and the rows from which a search can start."""

    def __init__(self, pair: ModelPair, scenarios: Sequence[Scenario]) -> None:
        self.gauge, self._scenarios = Gauge(pair), scenarios
        self._hazards = find_hazards(pair.model.graph)
        self._rng = np.random.default_rng([pair.settings.seed, len(self.gauge.conditions)])
        self._ran, self._met = np.zeros((2, len(self.gauge.conditions)), bool)
        # The readings of ordinary and found rows, by the position of their scenario.
        self._readings: dict[int, list[Reading]] = {}
        self._spaces: dict[int, RowSpace] = {}
        affordable = _SECONDS / max(scenarios[0].seconds_per_row, 1e-9)
        # Round down to a power of two, so that noise in the timing rarely changes the rows.
        self._runs_left = 1 << int(np.log2(np.clip(affordable, _MIN_RUNS, _MAX_RUNS)))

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
            for inside in itertools.islice((r for r in readings if r.met[k]), 1):
                others = [r for r in readings if r.ran[k] and not r.met[k]]
                if not others:
                    continue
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
