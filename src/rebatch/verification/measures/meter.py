"""Measure a batched model's errors and flips on typical rows, for a verdict or for tuning."""

from __future__ import annotations

import functools
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rebatch.files.load import outline
from rebatch.graph import draws
from rebatch.results import Execution
from rebatch.runtime.any_session import AnySession
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.opening import open_session
from rebatch.signature.reading import asked_execution
from rebatch.signature.rows import join
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification.case import Case
from rebatch.verification.compare import distances_of
from rebatch.verification.distance import is_lost, row_error
from rebatch.verification.trials import Outcome, Results, Trial

Run = Callable[[Row], Row]  # runs one batch
FRACTION_WITHIN = 0.99
# If none of this many rows is over a budget, then at 95 % confidence 99 % of all rows are within.
ENOUGH_ROWS = 300
ZEROS = "a row of zeros"  # a group in which only NaN and infinity count
_STANDARD_ERRORS = 2.5  # the room that a search leaves for other rows to come out worse


@dataclass
class Compared:
    """One row of a trial at one step."""

    trial: Trial
    step: int
    row: int
    error: float = 0.0
    output: str | None = None  # the continuous output with that error
    difference: float = 0.0  # the largest absolute one in any continuous output
    is_invalid: bool = False  # whether it has NaN or infinity where the original has a number
    flips: dict[str, tuple[int, int]] = field(default_factory=dict)  # of so many values

    @property
    def key(self) -> tuple[int, int, int]:
        return id(self.trial), self.step, self.row

    @property
    def flipped(self) -> list[str]:
        return [name for name, (count, _) in self.flips.items() if count]

    @property
    def flip_fraction(self) -> float:
        return max((count / max(size, 1) for count, size in self.flips.values()), default=0.0)


@dataclass(frozen=True)
class Measurement:
    """A model's figures in the group of rows where each is worst."""

    error: float  # 99 % of the rows are within this
    error_group: str
    typical_error: float  # the root mean square, which is steadier for ranking small changes
    flips: float  # the largest fraction of one discrete output's values that differ
    flipped_output: str | None
    flips_group: str
    # What `error` and `flips` may come to on other rows. A search should keep these in its budget.
    cautious_error: float
    cautious_flips: float
    rows: list[Compared] = field(repr=False)

    @property
    def worst(self) -> Compared:
        return max(self.rows, key=lambda row: (row.is_invalid, row.error))

    @classmethod
    def of(cls, rows: list[Compared]) -> Measurement:
        groups: dict[str, list[Compared]] = defaultdict(list)
        for row in rows:
            for name in row.trial.groups:
                groups[name].append(row)
        groups.pop(ZEROS, None)
        errors = {name: np.array([row.error for row in own]) for name, own in groups.items()}
        error, error_group = max((quantile(e, FRACTION_WITHIN), name) for name, e in errors.items())
        flips = [
            (*fraction, name) for name, own in groups.items() for fraction in _flip_fractions(own)
        ]
        fraction, _, output, flips_group = max(flips, default=(0.0, 0.0, None, ""))
        return cls(
            error=error,
            error_group=error_group,
            typical_error=max(math.hypot(*e) / math.sqrt(len(e)) for e in errors.values()),
            flips=fraction,
            flipped_output=output if fraction else None,
            flips_group=flips_group,
            cautious_error=max(map(_cautious_error, errors.values())),
            cautious_flips=max((cautious for _, cautious, *_ in flips), default=0.0),
            rows=[row for row in rows if row.is_invalid or ZEROS not in row.trial.groups],
        )


class ErrorMeter:
    """The models that it measures must have the interface of the case's batched file."""

    def __init__(self, case: Case, trials: Sequence[Trial]) -> None:
        self._case, self.trials, self._distances = case, trials, case.distances
        self.recorded = bool(case.pair.sampler.recorded_rows)
        self.discrete, self.continuous = self._distances.discrete, self._distances.continuous
        self.max_error, self.max_flips = self._distances.max_error, self._distances.max_flips
        self._excused: set[tuple[int, int, int]] = set()  # rows whose flips are due to rounding

    @property
    def rows(self) -> list[Row]:
        """The first group's rows, with those of its rollouts, for instance to calibrate on."""
        name = self.trials[0].groups[0]
        own = (trial for trial in self.trials if trial.groups[0].endswith(name))
        steps = (step for trial in own for step in self._case.original_steps(trial, beside=1))
        return [row for fed, _ in steps for row in fed]

    def meets(self, measured: Measurement) -> bool:
        """Whether these rows are within the budget. What is within the tolerance always is."""
        is_close = measured.error <= max(self.max_error, self._distances.usual_error)
        return is_close and measured.flips <= self.max_flips and not measured.worst.is_invalid

    def admits(self, measured: Measurement) -> bool:
        """Whether fresh rows are likely to be within the budget too. A search should ask this."""
        is_close = measured.cautious_error <= self.max_error
        return is_close and measured.cautious_flips <= self.max_flips and self.meets(measured)

    def excuse_flips(self, plain: Measurement) -> None:
        """Stop counting the flips that even the plain conversion has, which come from rounding."""
        self._excused |= {row.key for row in plain.rows if row.flipped}

    def measure_file(self, path: Path) -> Measurement:
        """Measure a file as its signature asks it to be run."""
        return self.measure(self.session(path, asked_execution(outline(path), path)).run)

    def session(self, path: Path, execution: Execution | None = None) -> AnySession:
        """Open a file with the same random draws as the original had."""
        case = self._case
        with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
            if case.unpinned is not case.pair:
                if draws.has_dropout(outline(path)):
                    path = draws.expand_dropout(path, Path(folder, "plain", path.name))
                path = draws.seed_draws(path, Path(folder, "seeded", path.name), 0)
                path = draws.pin(path, Path(folder, "pinned", path.name))
            return open_session(path, case.pair.settings, execution)

    def measure(self, run: Run, most_rows: int | None = None) -> Measurement:
        """Measure a function that runs a batch. `most_rows` are shared among the groups.

        A model with random draws must have them pinned, as `measure_file` does.
        """
        left = dict.fromkeys((name for trial in self.trials for name in trial.groups), math.inf)
        if most_rows is not None:
            left = dict.fromkeys(left, most_rows / len(left))
        rows: list[Compared] = []
        for trial in self.trials:
            if left[trial.groups[0]] > 0:
                left[trial.groups[0]] -= trial.size * len(trial.steps)
                outcomes = self._case.play(trial, functools.partial(self._results, run))
                rows += (self._compared(trial, outcome) for outcome in outcomes)
        return Measurement.of(rows)

    def _results(self, run: Run, rows: Sequence[Row], wanted: Results) -> Results:
        """Each row's result, or None where an error has changed its shape, as in a detector."""
        try:
            return self._case.unbatcher.rows(run(join(rows, self._case.pair.axes)), wanted)
        except ShapeMismatch:
            if len(rows) == 1:
                return [None]
        pairs = zip(rows, wanted, strict=True)
        return [want and self._results(run, [row], [want])[0] for row, want in pairs]

    def _compared(self, trial: Trial, outcome: Outcome) -> Compared:
        row, got, want = Compared(trial, outcome.step, outcome.row), outcome.got, outcome.want
        for name in sorted(self.continuous):
            error = math.inf if got is None else row_error(got[name], want[name])
            if error > row.error:
                row.error, row.output = error, name
            if got is not None and error:
                row.difference = max(row.difference, distances_of(got[name], want[name]).max())
            if got is not None and error == math.inf and is_lost(got[name], want[name]):
                row.output, row.is_invalid = name, True
        for name in sorted(self.discrete):
            fraction = 0 if row.key in self._excused else self._distances.of(name, got, want)
            row.flips[name] = round(fraction * max(want[name].size, 1)), want[name].size
        return row


def _flip_fractions(rows: Sequence[Compared]) -> Iterator[tuple[float, float, str]]:
    """Yield each discrete output's fraction of flips, its cautious fraction and its name."""
    for name in rows[0].flips:
        counts, sizes = zip(*(row.flips[name] for row in rows), strict=True)
        # The flips of one row come together, so the rows are what varies independently.
        margin, values = _STANDARD_ERRORS * math.hypot(*counts), max(sum(sizes), 1)
        yield sum(counts) / values, min((sum(counts) + margin) / values, 1.0), name


def quantile(errors: Array, fraction: float) -> float:
    """The smallest error that this fraction of the rows is within."""
    return float(np.sort(errors)[math.ceil(round(fraction * len(errors), 6)) - 1])


def _cautious_error(errors: Array) -> float:
    """The error of 99 % of the rows, plus a margin for the chance in drawing them.

    The tail is taken to fall off exponentially, at the rate that it does after the 90th percentile.
    """
    error = quantile(errors, FRACTION_WITHIN)
    if error == math.inf:
        return error
    decay = (error - quantile(errors, 0.9)) / math.log(10)
    return error + _STANDARD_ERRORS * decay / math.sqrt(len(errors) * (1 - FRACTION_WITHIN))
