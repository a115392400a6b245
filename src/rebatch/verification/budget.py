"""Measure how far a batched model lies from its original, in the terms of an error budget.

A row's *error* is its largest difference from the original, over that output's scale in that row.
For a discrete output, the share of its values that differ is counted instead: its *flips*.
"""

from __future__ import annotations

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rebatch.discovery.feeding import carry
from rebatch.files.load import load
from rebatch.graph import draws
from rebatch.graph.tolerances import default_rtols
from rebatch.results import Execution
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.opening import AnySession, open_session
from rebatch.runtime.session import Session
from rebatch.sampling.pair import ModelPair
from rebatch.signature.reading import asked_execution
from rebatch.signature.rows import join
from rebatch.signature.unbatch import ShapeMismatch
from rebatch.verification import typical
from rebatch.verification.compare import Tolerance
from rebatch.verification.discrete import discrete_outputs
from rebatch.verification.leeway import is_lost, row_error
from rebatch.verification.trials import Trial

Run = Callable[[Row], Row]  # runs one batch
SHARE_WITHIN = 0.99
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
    flipped: dict[str, int] = field(default_factory=dict)  # only the outputs that have flips

    @property
    def key(self) -> tuple[int, int, int]:
        return id(self.trial), self.step, self.row

    @property
    def flip_share(self) -> float:
        shares = (count / max(self.expected[name].size, 1) for name, count in self.flipped.items())
        return max(shares, default=0.0)

    @property
    def expected(self) -> Row:
        return self.trial.expected[self.step][self.row] or {}


@dataclass(frozen=True)
class Measurement:
    """A model's figures in the group of rows where each is worst."""

    error: float  # 99 % of the rows are within this
    typical_error: float  # the root mean square, which is steadier for ranking small changes
    flips: float  # the largest share of one discrete output's values that differ
    flipped_output: str | None
    # What `error` and `flips` may come to on other rows. A search should keep these in its budget.
    cautious_error: float
    cautious_flips: float
    rows: list[Compared] = field(repr=False)

    @property
    def worst(self) -> Compared:
        return max(self.rows, key=lambda row: (row.is_invalid, row.error))

    @property
    def worst_error(self) -> float:
        return self.worst.error


class ErrorMeter:
    """Holds typical rows with the original's results, and measures batched models against them."""

    def __init__(
        self,
        pair: ModelPair,
        use: typical.Use = "search",
        groups: Sequence[typical.Group] | None = None,
    ) -> None:
        """The models that are measured must have the interface of `pair.batched`.

        Rows are drawn for the given `use`, unless there are `groups` already.
        """
        self._pair, self._unbatcher = pair, pair.unbatcher()
        self._is_random = bool(draws.random_outputs(pair.model, pinned=False))
        if groups is None:
            with self._pinned(pair.original) as path:
                original = Session(path, pair.settings, label=str(pair.original))
            groups = typical.draw(pair, original, use)
        self.groups = groups
        self.recorded = bool(pair.sampler.recorded_rows)
        first = next(filter(None, groups[0].trials[0].expected[0]))
        self.discrete = discrete_outputs(pair.model, first)
        self._skipped = draws.random_outputs(pair.model, pinned=True)
        self.continuous = first.keys() - self.discrete - self._skipped
        rtols = default_rtols(pair.model.graph)
        self.tolerance = Tolerance(rtols, pair.settings, ())
        settings = pair.settings
        usual = max((rtols.get(name, 0.0) for name in self.continuous), default=0.0)
        self.usual_error = usual if settings.rtol is None else settings.rtol
        # A budget of flips alone leaves the other outputs their usual tolerance.
        self.max_error = settings.max_error or self.usual_error
        self.max_flips = settings.max_flips or 0.0
        self.excused: set[tuple[int, int, int]] = set()  # rows whose flips are due to rounding

    @property
    def rows(self) -> list[Row]:
        """The main scenario's rows, with those of its rollouts, for instance to calibrate on."""
        main = [group for group in self.groups if group.scenario is self.groups[0].scenario]
        trials = {id(trial): trial for group in main for trial in group.trials}
        return [row for trial in trials.values() for rows in trial.steps for row in rows]

    @property
    def rollout_steps(self) -> int:
        trials = (trial for group in self.groups for trial in group.trials if trial.state)
        return max((len(trial.steps) for trial in trials), default=0)

    def meets(self, measured: Measurement) -> bool:
        """Whether these rows are within the budget."""
        is_close = measured.error <= self.max_error and measured.flips <= self.max_flips
        return is_close and not measured.worst.is_invalid

    def admits(self, measured: Measurement) -> bool:
        """Whether fresh rows are likely to be within the budget too. A search should ask this."""
        is_close = measured.cautious_error <= self.max_error
        return is_close and measured.cautious_flips <= self.max_flips and self.meets(measured)

    def excuse_flips(self, plain: Measurement) -> None:
        """Stop counting the flips that even the plain conversion has, which come from rounding."""
        self.excused |= {row.key for row in plain.rows if row.flipped}

    def measure_file(
        self, path: Path, most_rows: int | None = None, execution: Execution | None = None
    ) -> Measurement:
        """Measure a file as its signature asks it to be run, or else with the given `execution`."""
        execution = execution or asked_execution(load(path).model, path)
        return self.measure(self.session(path, execution).run, most_rows)

    def session(self, path: Path, execution: Execution | None = None) -> AnySession:
        """Open a file with the same random draws as the original had."""
        with self._pinned(path) as pinned:
            return open_session(pinned, self._pair.settings, execution)

    def measure(self, run: Run, most_rows: int | None = None) -> Measurement:
        """Measure a function that runs a batch. `most_rows` cuts each group short, to save time.

        A model with random draws must have them pinned, as `measure_file` does.
        """
        done: dict[int, list[Compared]] = {}
        groups = []
        for group in self.groups:
            rows: list[Compared] = []
            for trial in group.trials:
                if most_rows is None or len(rows) < most_rows:
                    if id(trial) not in done:
                        done[id(trial)] = list(self._compare_trial(run, trial))
                    rows += done[id(trial)]
            groups.append(rows)
        errors = [np.array([row.error for row in rows]) for rows in groups]
        flips = [share for rows in groups for share in self._flip_shares(rows)]
        share, _, output = max(flips, default=(0.0, 0.0, None))
        return Measurement(
            error=max(_quantile(e, SHARE_WITHIN) for e in errors),
            typical_error=max(math.hypot(*e) / math.sqrt(len(e)) for e in errors),
            flips=share,
            flipped_output=output if share else None,
            cautious_error=max(map(_cautious_error, errors)),
            cautious_flips=max((cautious for _, cautious, _ in flips), default=0.0),
            rows=[row for rows in done.values() for row in rows],
        )

    @contextlib.contextmanager
    def _pinned(self, path: Path) -> Iterator[Path]:
        """The file or, if it has random draws, a passing copy in which they are fixed."""
        if not self._is_random:
            yield path
            return
        with tempfile.TemporaryDirectory(prefix="rebatch-") as folder:
            if draws.has_dropout(self._pair.model):
                path = draws.expand_dropout(path, Path(folder, "plain", path.name))
            path = draws.seed_draws(path, Path(folder, "seeded", path.name), 0)
            yield draws.pin(path, Path(folder, "pinned", path.name))

    def _compare_trial(self, run: Run, trial: Trial) -> Iterator[Compared]:
        """In a rollout the model is fed its own states, so that its errors add up as in use."""
        pair = self._pair
        carried: list[Row] = [{} for _ in range(trial.size)]
        for step, (rows, expected) in enumerate(zip(trial.steps, trial.expected, strict=True)):
            fed = [row | state for row, state in zip(rows, carried, strict=True)]
            results = self._results(run, fed, expected)
            for k, (got, want) in enumerate(zip(results, expected, strict=True)):
                if want is not None:
                    yield self._compare_row(Compared(trial, step, k), got, want)
                if (result := got or want) is not None:
                    carried[k] = carry(pair.interface, trial.state, fed[k], result)

    def _results(
        self, run: Run, rows: Sequence[Row], expected: Sequence[Row | None]
    ) -> Sequence[Row | None]:
        """Each row's result, or None where an error has changed its shape, as in a detector."""
        try:
            return self._unbatcher.rows(run(join(rows, self._pair.axes)), expected)
        except ShapeMismatch:
            if len(rows) == 1:
                return [None]
        return [
            want and self._results(run, [row], [want])[0]
            for row, want in zip(rows, expected, strict=True)
        ]

    def _compare_row(self, row: Compared, got: Row | None, want: Row) -> Compared:
        for name, wanted in want.items():
            if name in self.continuous:
                error = math.inf if got is None else row_error(got[name], wanted)
                if error > row.error:
                    row.error, row.output = error, name
                if got is not None and error:
                    row.difference = max(row.difference, _largest_difference(got[name], wanted))
                if got is not None and error == math.inf and is_lost(got[name], wanted):
                    row.output, row.is_invalid = name, True
            elif name not in self._skipped and row.key not in self.excused:
                count = max(wanted.size, 1)
                if got is not None:
                    count = self.tolerance.gap(name, got[name], wanted).count
                row.flipped |= {name: count} if count else {}
        return row

    def _flip_shares(self, rows: Sequence[Compared]) -> Iterator[tuple[float, float, str]]:
        """Yield each discrete output's share of flips, its cautious share and its name."""
        for name in sorted(self.discrete - self._skipped):
            values = max(sum(row.expected[name].size for row in rows), 1)
            counts = [row.flipped.get(name, 0) for row in rows]
            # The flips of one row come together, so the rows are what varies independently.
            margin = _STANDARD_ERRORS * math.hypot(*counts)
            yield sum(counts) / values, min((sum(counts) + margin) / values, 1.0), name


def _largest_difference(got: Array, want: Array) -> float:
    with np.errstate(all="ignore"):
        differences = np.abs(got.astype(np.float64) - want.astype(np.float64))
    return float(differences.max(initial=0, where=np.isfinite(differences)))


def _quantile(errors: Array, share: float) -> float:
    """The smallest error that this share of the rows is within."""
    return float(np.sort(errors)[math.ceil(round(share * len(errors), 6)) - 1])


def _cautious_error(errors: Array) -> float:
    """The error of 99 % of the rows, plus a margin for the chance in drawing them.

    The tail is taken to fall off exponentially, at the rate that it does after the 90th percentile.
    """
    error = _quantile(errors, SHARE_WITHIN)
    if error == math.inf:
        return error
    decay = (error - _quantile(errors, 0.9)) / math.log(10)
    return error + _STANDARD_ERRORS * decay / math.sqrt(len(errors) * (1 - SHARE_WITHIN))
