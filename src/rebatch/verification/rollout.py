"""Streams, in which a model is fed its own states, so that a small drift adds up and shows."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from rebatch.errors import UsageError, require_known
from rebatch.graph.shapes import compatible, without_names
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import RunError, Session
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.sampler import Scenario
from rebatch.signature.states import pair_states
from rebatch.verification.compare import is_float
from rebatch.verification.trials import Pair, Trial

STEPS = 48
_MOST_STEPS, _SECONDS, _BYTES = 192, 0.3, 64 << 20  # a cheap model is rolled out further
_STREAMS = 6


def find_state(pair: ModelPair, sample: Pair) -> dict[str, str]:
    """Outputs, and the input that each feeds at the next step."""
    row, result = sample

    def fits(output: str, name: str) -> bool:
        declared = pair.interface.inputs[name].shape
        room = without_names(declared) if declared else row[name].shape
        return result[output].dtype == row[name].dtype and compatible(result[output].shape, room)

    given = pair.settings.state
    require_known(given, result, "state", "outputs")
    require_known(filter(None, given.values()), row, "state", "inputs")
    for output, name in given.items():
        if name and not fits(output, name):
            raise UsageError(
                f"state: the output {output!r} ({_form(result[output])}) cannot feed the input "
                f"{name!r} ({_form(row[name])})."
            )
    if given:
        return {output: name for output, name in given.items() if name}
    return pair_states(list(pair.interface.inputs), list(result), fits)


def _form(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def roll(
    pair: ModelPair, original: Session, steps: Iterable[Sequence[Row]], state: Mapping[str, str]
) -> Trial:
    """Run the original along each stream, as far as it goes.

    It may fail from the third step on, and overflow once the rollout is long enough.
    Only the first step's states are taken from `steps`.
    """
    trial = Trial("in a rollout", [], [], dict(state))
    results: list[Row] = []
    for step, fresh in enumerate(steps):
        rows = list(fresh)
        for k, result in enumerate(results):
            carried = {name: result[output] for output, name in state.items()}
            rows[k] = _with_room(pair, rows[k], carried) | carried
        try:
            results = [original.run(row) for row in rows]
        except RunError:
            if step < 2:
                raise
            break
        if step >= STEPS and not all(_is_finite(r[output]) for r in results for output in state):
            break
        trial.steps.append(rows)
        trial.expected.append(list(results))
    return trial


def _is_finite(array: Array) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())


def _with_room(pair: ModelPair, row: Row, carried: Row) -> Row:
    """A mask that covers a cache grows with it."""
    sizes = (zip(carried[name].shape, row[name].shape, strict=False) for name in carried)
    growth = max((now - before for pairs in sizes for now, before in pairs), default=0)
    grown = {}
    for name, spec in pair.interface.inputs.items() if growth > 0 else ():
        covers = [bool(re.search("past|total", str(size).lower())) for size in spec.shape or ()]
        if name not in carried and any(covers):
            grown[name] = np.pad(row[name], [(0, growth * k) for k in covers], mode="edge")
    return row | grown


def plan(
    pair: ModelPair,
    original: Session,
    scenario: Scenario,
    pool: Sequence[Pair],
    state: Mapping[str, str],
) -> Trial:
    """Raises `RunError` if the original cannot be rolled out, from drawn states or from zeros."""
    rng, (sample, result) = pair.sampler.rng, pool[0]
    # A cache that grows has one length for all rows, and costs more with each step.
    grows = any(result[output].shape != sample[name].shape for output, name in state.items())
    affordable = min(
        _SECONDS / max(scenario.seconds_per_row, 1e-9),
        _BYTES / max(scenario.row_bytes + scenario.output_bytes, 1),
    )
    length = _MOST_STEPS if affordable >= _MOST_STEPS * _STREAMS and not grows else STEPS
    # Every third stream gets the smallest rows only, since a large state hides a small drift.
    ranked = sorted((row for row, _ in pool), key=lambda row: _loudness(row, state.values()))
    ends = [len(ranked) if k % 3 else 1 + len(ranked) // 8 for k in range(_STREAMS)]

    def fresh() -> list[Row]:
        return [ranked[k] for k in rng.integers(ends)]

    def steps(first: list[Row]) -> Iterator[list[Row]]:
        yield first
        yield from (fresh() for _ in range(length - 1))

    def attempt(starts: list[Row]) -> Trial:
        first = starts
        if not grows:  # each stream has run for a number of steps of its own
            lead = roll(pair, original, [starts, *(fresh() for _ in starts[1:])], state).steps
            first = [lead[k % len(lead)][k] for k in range(_STREAMS)]
        shared = {name: first[0][name] for name, axis in pair.axes.items() if axis == "shared"}
        first = first if pair.one_row else [row | shared for row in first]
        return roll(pair, original, steps(first), state)

    starts, half = fresh(), _STREAMS // 2
    zeroed = [row | {name: np.zeros_like(row[name]) for name in state.values()} for row in starts]
    tried = []
    for first in ([*starts[:half], *zeroed[half:]], zeroed, starts):
        with contextlib.suppress(RunError):
            tried.append(attempt(first))
            if len(tried[-1].steps) >= STEPS:
                break
    return max(tried, key=lambda trial: len(trial.steps)) if tried else attempt(starts)


def _loudness(row: Row, states: Iterable[str]) -> float:
    signals = [row[name] for name in row.keys() - states if is_float(row[name].dtype)]
    return max((float(np.abs(array).max()) for array in signals if array.size), default=0.0)
