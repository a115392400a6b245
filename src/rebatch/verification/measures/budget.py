"""The measure of typical rows: 99 % of each group must be within the budget."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

from rebatch.errors import quoted
from rebatch.runtime.faults import RunError
from rebatch.verification.case import Case
from rebatch.verification.check import Check
from rebatch.verification.compare import Gap
from rebatch.verification.faults import Difference, Fault
from rebatch.verification.measures.judge import Judge
from rebatch.verification.measures.meter import (
    ENOUGH_ROWS,
    ZEROS,
    Compared,
    ErrorMeter,
    Measurement,
)
from rebatch.verification.trials import Trial


def within_budget(case: Case, check: Check[Trial], trials: Sequence[Trial]) -> Fault | None:
    """This also fills in the figures of the case's budget. A replay holds its one row to it."""
    meter, figures, distances = ErrorMeter(case, trials), case.budget, case.distances
    try:
        measured = meter.measure(lambda feed: case.batched(whole=False).run(feed))
    except RunError as error:
        case.is_exact = False
        return Fault(f"it fails on typical rows: {error}", is_over_budget=True)
    rows = measured.rows
    usual = [row.error <= distances.usual_error and not row.flipped for row in rows]
    case.is_exact = 2 * sum(usual) > len(usual)
    figures.max_abs_diff = max(row.difference for row in rows)
    if not meter.meets(measured):
        measured = _without_rounding(case, check, meter, measured)
    if case.saved:
        flips = max(row.flip_fraction for row in rows)
        measured = replace(measured, error=measured.worst.error, flips=flips)
    figures.rows, figures.recorded, figures.replayed = len(rows), meter.recorded, bool(case.saved)
    figures.rollout_steps = max((len(trial.steps) for trial in trials if trial.state), default=0)
    figures.discrete_outputs = sorted(meter.discrete)
    figures.flips = measured.flips if meter.discrete else None
    if meter.continuous:
        figures.error, figures.worst_error = measured.error, measured.worst.error
        figures.output = measured.worst.output
    if not meter.meets(measured):
        return _over_budget(case, meter, measured)
    figures.within_budget = True
    if not case.saved:
        _add_notes(case, meter)
    return None


def _without_rounding(
    case: Case, check: Check[Trial], meter: ErrorMeter, measured: Measurement
) -> Measurement:
    """Even a float32 part of the file flips a value on a boundary, or is ill-conditioned.

    The rows are examined until one is not down to that.
    """
    judge = Judge(case, check, case.distances.tolerance)

    def is_rounding(row: Compared, outputs: Collection[str]) -> bool:
        trial = _as_difference(row).to_replay()
        if outputs == row.flipped:  # the step by itself, since the states may be in a low precision
            *_, (fed, results) = case.original_steps(trial)
            trial = replace(trial, steps=[fed], results=[results], state={})
        found = judge.differences(trial, outputs)
        return bool(found) and not judge.unexcused(found) and not any(d.beyond for d in found)

    flipped = [row for row in measured.rows if row.flipped and measured.flips > meter.max_flips]
    flips = list(itertools.takewhile(lambda row: is_rounding(row, row.flipped), flipped))
    far = [row for row in measured.rows if row.error > meter.max_error < measured.error]
    errors = list(itertools.takewhile(lambda row: is_rounding(row, meter.continuous), far))
    for row in flips:
        row.flips = {name: (0, size) for name, (_, size) in row.flips.items()}
    for row in errors:
        row.error = 0.0
    if flips or errors:
        case.note(
            f"In {len({row.key for row in (*flips, *errors)})} rows a value sits on a rounding "
            "boundary in the original, or is ill-conditioned. They do not count against the budget."
        )
    return Measurement.of(measured.rows)


def _over_budget(case: Case, meter: ErrorMeter, measured: Measurement) -> Fault:
    def rows_of(group: str) -> list[Compared]:
        return [row for row in measured.rows if group in row.trial.groups]

    if (row := measured.worst).is_invalid:
        groups = row.trial.groups
        place = f"on {ZEROS}" if ZEROS in groups else f"in one of the {groups[0]}"
        cause = f"has NaN or infinity {place}, where the original has a number"
    elif measured.error > meter.max_error:
        row = max(rows := rows_of(measured.error_group), key=lambda row: row.error)
        sizes = (
            f"the saved row has an error of {row.error:.3g}"
            if case.saved
            else f"99 % of {len(rows):,} {measured.error_group} are within {measured.error:.3g}, "
            f"and the worst has {row.error:.3g}"
        )
        cause = f"is over the budget: {sizes}, but {case.distances.stated_error}"
    else:
        row = max(rows := rows_of(measured.flips_group), key=lambda row: row.flip_fraction)
        row = replace(row, output=measured.flipped_output)
        cause = (
            f"is over the budget: a fraction of {measured.flips:.3g} of its values differ in "
            f"{len(rows):,} {measured.flips_group}, but max_flips is {meter.max_flips:g}"
        )
    return Fault(f"output {row.output!r} {cause}", _as_difference(row), is_over_budget=True)


def _as_difference(row: Compared) -> Difference:
    return Difference(row.trial, row.step, row.row, Gap(row.output or "", row.difference))


def _add_notes(case: Case, meter: ErrorMeter) -> None:
    settings, group = case.pair.settings, meter.trials[0].groups[0]
    fresh = sum(trial.size for trial in meter.trials if group in trial.groups)
    if fresh < ENOUGH_ROWS:
        cure = f"Record {2 * ENOUGH_ROWS} or more, since tuning takes half."
        case.note(
            f"Only {fresh} fresh {group} were judged, which is too few to show that 99 % of all "
            "rows are within the budget. "
            + (cure if meter.recorded else "The model is too slow or too large for more.")
        )
    if settings.max_flips is not None and not meter.discrete:
        case.note("max_flips has no effect, because no output is discrete.")
    if settings.max_error is not None and not meter.continuous:
        case.note(
            f"max_error has no effect, because the values of {quoted(sorted(meter.discrete))} "
            "are discrete. Their budget is max_flips."
        )
