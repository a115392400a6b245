"""Rollouts feed a model its own states for many steps, so that a small drift adds up.

Each row of a rollout is an independent *stream*.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from rebatch.discovery.feeding import carry, with_states
from rebatch.discovery.states import States, fits, observe_states
from rebatch.errors import UsageError, quoted
from rebatch.graph.tolerances import is_finite, is_float
from rebatch.runtime.arrays import Array, Row, row_bytes
from rebatch.runtime.faults import RunError
from rebatch.signature.states import Evidence, given_states
from rebatch.verification.case import Case, Pool
from rebatch.verification.compare import same_shapes
from rebatch.verification.effort import KEPT_BYTES, largest_batch
from rebatch.verification.trials import Results, Trial

_STEPS, _MORE_STEPS, _MORE_SECONDS = 48, 192, 0.3  # a cheap model gets the longer rollout
_STREAMS = 6
# Both models hold a cache, and the runtime cannot reuse its memory for the next, longer one.
_COPIES_OF_A_CACHE = 4
_PURPOSE = "in a rollout"


def trials(case: Case) -> list[Trial]:
    """Shared values that select another branch may update the state differently."""
    planned, result = [], case.result
    for pool in case.branches:
        found = find_states(case, pool)
        result.state = found.pairs
        for note in found.notes:
            case.note(note)
        if case.random & set(result.state):
            case.note("No rollout was made, because a state depends on random draws.")
        elif result.state and (trial := _attempted(case, pool, result.state)):
            result.rollout_steps = max(result.rollout_steps, len(trial.steps))
            kept = replace(trial, steps=trial.steps[: len(trial.results)])
            for fed, _ in case.original_steps(kept):
                case.other_rows += fed
            planned += case.as_run(trial)
    return planned


def find_states(case: Case, pool: Pool) -> States:
    """The states to roll out: those that the user gave, or else those that are found."""
    pair, (row, result) = case.pair, pool.samples[0]
    if not pair.settings.state:
        return observe_states(pair.model, pair.interface, case.original(), pool.samples, True)
    pairs = given_states(pair.settings.state, row, result)
    for output, name in pairs.items():
        if not fits(pair.interface, row, result, output, name):
            raise UsageError(
                f"state: the output {output!r} ({_describe(result[output])}) cannot feed the input "
                f"{name!r} ({_describe(row[name])})."
            )
    return States({output: Evidence(name, "as given") for output, name in pairs.items()})


def _describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _attempted(case: Case, pool: Pool, state: Mapping[str, str]) -> Trial | None:
    try:
        return plan(case, pool, state, KEPT_BYTES // 8)
    except RunError as error:
        if case.pair.settings.state:
            message = f"state: the original cannot be fed its own states. {error}"
            raise UsageError(message) from error
        own = quoted(state)
        case.note(f"No rollout was made, because the original fails when it is fed its own {own}.")
        return None


def plan(case: Case, pool: Pool, state: Mapping[str, str], kept_bytes: int) -> Trial:
    """Plan a rollout from drawn states and from zeros, keeping this much of the original's results.

    Raises `RunError` if the original cannot be rolled out from either.
    """
    pair, (row, result) = case.pair, pool.samples[0]
    # A cache that grows has one length for all rows, and costs more with each step.
    second = with_states(pair.interface, row, carry(pair.interface, state, row, result))
    grows = not same_shapes(second, row)
    streams, length = _growing_size(case, row, second) if grows else _steady_size(case, pool)
    # Every third stream is fed only the rows with the smallest values, because a large state would
    # hide a small drift.
    ranked = sorted((r for r, _ in pool.samples), key=lambda r: _largest_input(r, state.values()))
    choices = [len(ranked) if k % 3 else 1 + len(ranked) // 8 for k in range(streams)]

    def starting_with(first: list[Row], steps: int) -> Trial:
        later = ([ranked[k] for k in pair.sampler.rng.integers(choices)] for _ in range(steps - 1))
        return Trial(_PURPOSE, [first, *later], [], dict(state))

    def attempt(starts: list[Row]) -> Trial:
        if not grows:  # advance stream k by k steps, so that counters differ between rows
            warm_up = [fed for fed, _ in _run(case, starting_with(starts, streams))]
            starts = [warm_up[k % len(warm_up)][k] for k in range(streams)]
        shared = {name: starts[0][name] for name in case.shared}
        trial = starting_with(starts if pair.one_row else [r | shared for r in starts], length)
        steps, size = 0, 0
        for steps, (_, results) in enumerate(_run(case, trial), 1):
            size += sum(row_bytes(one or {}) for one in results)
            if steps == 1 or size <= kept_bytes:
                trial.results.append(results)
        return replace(trial, steps=trial.steps[:steps])

    drawn = [ranked[k] for k in pair.sampler.rng.integers(choices)]
    zeroed = [r | {name: np.zeros_like(r[name]) for name in state.values()} for r in drawn]
    tried = []
    for starts in ([*drawn[: streams // 2], *zeroed[streams // 2 :]], zeroed, drawn):
        with contextlib.suppress(RunError):
            tried.append(attempt(starts))
            if len(tried[-1].steps) >= min(length, _STEPS):
                return tried[-1]
    longest = max(tried, key=lambda trial: len(trial.steps)) if tried else attempt(drawn)
    case.note(f"The original fails after {len(longest.steps)} steps of a rollout.")
    return longest


def _steady_size(case: Case, pool: Pool) -> tuple[int, int]:
    """The number of streams and of steps."""
    cost = pool.scenario.cost
    streams = min(_STREAMS, max(largest_batch(cost), 2))
    is_cheap = case.effort.runs(cost, _MORE_SECONDS, _MORE_STEPS * streams) >= _MORE_STEPS * streams
    return streams, _MORE_STEPS if is_cheap else _STEPS


def _growing_size(case: Case, first: Row, second: Row) -> tuple[int, int]:
    """The number of streams and of steps for a cache that grows as it does between these rows."""
    for steps in (_STEPS, _STEPS // 2, _STEPS // 4, _STEPS // 8):
        last = {
            name: tuple(
                max(a + (b - a) * steps, 1)
                for a, b in zip(array.shape, second[name].shape, strict=False)
            )
            for name, array in first.items()
        }
        if (streams := largest_batch(case.pair.sampler.cost(last)) // _COPIES_OF_A_CACHE) >= 2:
            break
    if steps < _STEPS:
        case.note(f"The cache is large, so a rollout got {steps} steps in place of {_STEPS}.")
    return min(max(streams, 2), _STREAMS), steps


def _run(case: Case, trial: Trial) -> Iterator[tuple[list[Row], Results]]:
    """The steps that the original can take.

    A failure in the first two is raised, and a later one ends the rollout. So does a state that is
    no longer finite after the usual number of steps.
    """
    done = 0
    try:
        for fed, results in case.original_steps(trial):
            states = (one[output] for one in results if one for output in trial.state)
            if done >= _STEPS and not all(map(is_finite, states)):
                return
            case.observe([result for result in results if result])
            yield fed, results
            done += 1
    except RunError:
        if done < 2:
            raise


def _largest_input(row: Row, states: Iterable[str]) -> float:
    signals = [row[name] for name in row.keys() - states if is_float(row[name].dtype)]
    return max((float(np.abs(array).max()) for array in signals if array.size), default=0.0)
