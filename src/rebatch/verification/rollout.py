"""Rollouts feed a model its own states for many steps, so that a small drift adds up.

Each row of a rollout is an independent *stream*.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from rebatch.discovery.feeding import carry, with_states
from rebatch.discovery.states import States, fits, observe_states
from rebatch.errors import UsageError
from rebatch.graph.tolerances import is_float
from rebatch.results import Mismatch, Verification
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import RunError, Session
from rebatch.sampling.pair import ModelPair
from rebatch.sampling.scenario import Scenario
from rebatch.signature.states import Evidence, given_states
from rebatch.verification.trials import Sample, Trial

STEPS = 48
# A model is rolled out for _MAX_STEPS instead of STEPS if that fits these budgets.
_MAX_STEPS, _BUDGET_SECONDS, _BUDGET_BYTES = 192, 0.3, 64 << 20
_STREAMS = 6


def find_state(pair: ModelPair, original: Session, pool: Sequence[Sample]) -> States:
    """The states to roll out: those that the user gave, or else those that are found."""
    if not pair.settings.state:
        return observe_states(pair.model, pair.interface, original, pool, windows=True)
    row, result = pool[0]
    pairs = given_states(pair.settings.state, row, result)
    for output, name in pairs.items():
        if not fits(pair.interface, row, result, output, name):
            raise UsageError(
                f"state: the output {output!r} ({_describe_array(result[output])}) cannot feed "
                f"the input {name!r} ({_describe_array(row[name])})."
            )
    return States({output: Evidence(name, "as given") for output, name in pairs.items()})


def check_signature(pair: ModelPair, result: Verification) -> Mismatch | None:
    """Compare the pairs that a runner will use with those of `result`, which were rolled out."""
    given, found = pair.settings.state, result.state
    if pair.signature is None or pair.one_row:
        return None
    signed = {o: name for o, name in pair.signature.state.items() if given.get(o, True)}
    others = {output: name for output, name in signed.items() if found.get(output) != name}
    if given:
        is_wrong = bool(found) and signed != found
    else:
        is_wrong = any(output in found or name in found.values() for output, name in others.items())
    if is_wrong:
        return Mismatch(
            cause=f"the signature of {pair.batched.name} has {_describe(signed)}, so a runner "
            f"would not feed {_describe(found)}. Convert it again"
            + (" with these pairs" if given else ", or give the right pairs with `--state`")
        )
    if others and not given:
        result.notes.append(
            f"Nothing confirms {_describe(others)} in the signature. Convert the model again or, "
            "if that is right, give all pairs with `--state` to roll them out."
        )
    return None


def _describe(state: Mapping[str, str]) -> str:
    pairs = ", ".join(f"{output!r} -> {name!r}" for output, name in state.items())
    return f"the state{'s' * (len(state) > 1)} {pairs}" if state else "no states"


def _describe_array(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def run_original(
    pair: ModelPair, original: Session, steps: Iterable[Sequence[Row]], state: Mapping[str, str]
) -> Trial:
    """Run the original along each stream, feeding it its own states after the first step.

    A failure in the first two steps is raised, and a later one ends the rollout. So does a state
    that is no longer finite after `STEPS` steps.
    """
    trial = Trial("in a rollout", [], [], dict(state))
    results: list[Row] = []
    for step, new_rows in enumerate(steps):
        rows = list(new_rows)
        for k, result in enumerate(results):
            carried = carry(pair.interface, state, trial.steps[-1][k], result)
            rows[k] = with_states(pair.interface, rows[k], carried)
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


def plan(
    pair: ModelPair,
    original: Session,
    scenario: Scenario,
    pool: Sequence[Sample],
    state: Mapping[str, str],
) -> Trial:
    """Plan a rollout, trying drawn states and zeros as its start.

    Raises `RunError` if the original cannot be rolled out from either.
    """
    rng, (sample, result) = pair.sampler.rng, pool[0]
    # A cache that grows has one length for all rows, and costs more with each step.
    carried = carry(pair.interface, state, sample, result)
    grows = any(value.shape != sample[name].shape for name, value in carried.items())
    affordable = min(
        _BUDGET_SECONDS / max(scenario.seconds_per_row, 1e-9),
        _BUDGET_BYTES / max(scenario.row_bytes + scenario.output_bytes, 1),
    )
    length = _MAX_STEPS if affordable >= _MAX_STEPS * _STREAMS and not grows else STEPS
    # Every third stream is fed only the rows with the smallest values, because a large state would
    # hide a small drift.
    ranked = sorted((row for row, _ in pool), key=lambda row: _largest_input(row, state.values()))
    choice_counts = [len(ranked) if k % 3 else 1 + len(ranked) // 8 for k in range(_STREAMS)]

    def new_rows() -> list[Row]:
        return [ranked[k] for k in rng.integers(choice_counts)]

    def steps(first: list[Row]) -> Iterator[list[Row]]:
        yield first
        yield from (new_rows() for _ in range(length - 1))

    def attempt(starts: list[Row]) -> Trial:
        first = starts
        if not grows:
            # Advance stream k by k steps, so that counters and positions differ between rows.
            warm_up = run_original(
                pair, original, [starts, *(new_rows() for _ in starts[1:])], state
            ).steps
            first = [warm_up[k % len(warm_up)][k] for k in range(_STREAMS)]
        shared = {name: first[0][name] for name, axis in pair.axes.items() if axis == "shared"}
        first = first if pair.one_row else [row | shared for row in first]
        return run_original(pair, original, steps(first), state)

    starts, half = new_rows(), _STREAMS // 2
    zeroed = [row | {name: np.zeros_like(row[name]) for name in state.values()} for row in starts]
    tried = []
    for first in ([*starts[:half], *zeroed[half:]], zeroed, starts):
        with contextlib.suppress(RunError):
            tried.append(attempt(first))
            if len(tried[-1].steps) >= STEPS:
                break
    return max(tried, key=lambda trial: len(trial.steps)) if tried else attempt(starts)


def _largest_input(row: Row, states: Iterable[str]) -> float:
    signals = [row[name] for name in row.keys() - states if is_float(row[name].dtype)]
    return max((float(np.abs(array).max()) for array in signals if array.size), default=0.0)
